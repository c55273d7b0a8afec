"""The order in which the readers of many streams get their tokens."""

import asyncio

import numpy as np

from stepgraph.outputs import CompletionOutput, RequestMetrics, RequestOutput
from stepgraph.runtime.async_engine.messages import Accepted
from stepgraph.runtime.async_engine.ready_queue import ReadyQueue
from stepgraph.runtime.async_engine.stream import OutputStream
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import PrefillResult, SequenceDelta, SequenceEnd
from stepgraph.sampling_params import RequestOutputKind, SamplingParams


def accepted_stream(queue):
    raw = RawRequest("", SamplingParams(output_kind=RequestOutputKind.DELTA), 0, None)
    stream = OutputStream("id", [raw], None, True, queue, lambda aborts: None)
    stream.put(0, Accepted([(None, np.zeros(1, np.int32))]))
    return stream


def give_token(stream, position):
    if position:
        stream.put_token(0, 0, position, position)
    else:
        prefill = PrefillResult(None, 0, RequestMetrics(0.0))
        stream.put(0, tuple(SequenceDelta(0, 0, [0], prefill=prefill)))


def test_a_first_token_passes_busy_streams_and_each_of_those_has_its_turn():
    read = []

    async def read_all(number, stream):
        async for _, output in stream:
            read.append((number, output.outputs[0].token_ids))

    async def main():
        queue = ReadyQueue()
        *busy, new = streams = [accepted_stream(queue) for _ in range(101)]
        readers = [asyncio.create_task(read_all(*pair)) for pair in enumerate(streams)]
        for position in range(40):  # the engine is faster than the readers
            for stream in busy:
                give_token(stream, position)
            if position == 20:
                read.append("sent")
                give_token(new, 0)
            await asyncio.sleep(0)
        for _ in range(100):
            await asyncio.sleep(0)
        assert not any(reader.done() for reader in readers)

    asyncio.run(main())
    assert read.index((100, [0])) - read.index("sent") < 20
    read.remove("sent")
    for number in range(100):
        deltas = [tokens for reader, tokens in read if reader == number]
        assert [token for tokens in deltas for token in tokens] == list(range(40))
        assert max(map(len, deltas)) < 20


def test_an_abort_keeps_tokens_that_wait_for_their_turn_and_a_repeat_counts_once():
    async def main():
        stream = accepted_stream(ReadyQueue())
        for position in (0, 1, 2, 1, 2, 3):
            give_token(stream, position)
        stream.abort()
        give_token(stream, 4)
        await asyncio.sleep(0)
        return [output.outputs[0] async for _, output in stream]

    (completion,) = asyncio.run(main())
    assert (completion.token_ids, completion.finish_reason) == ([0, 1, 2, 3], "abort")


def test_the_last_output_has_the_ending_though_the_engine_sends_them_apart():
    """As it does while a KV connector saves the request's blocks."""

    async def main():
        stream = accepted_stream(ReadyQueue())
        give_token(stream, 0)
        reader = asyncio.create_task(collect(stream))
        await asyncio.sleep(0)
        stream.put(0, tuple(SequenceDelta(0, 1, [1], end=SequenceEnd("", "length", None))))
        await asyncio.sleep(0.01)
        whole = CompletionOutput(0, "", [0, 1], finish_reason="length")
        metrics = RequestMetrics(0.0)
        stream.put(0, RequestOutput("id", None, [0], None, [whole], True, metrics=metrics))
        return await reader

    async def collect(stream):
        return [(x.finished, x.outputs[0].token_ids) async for _, x in stream]

    assert asyncio.run(main()) == [(False, [0]), (True, [1])]
