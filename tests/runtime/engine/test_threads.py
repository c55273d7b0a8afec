"""A short call from one thread joins another thread's long call, and does not wait for its end."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stepgraph import LogitsProcessor
from stepgraph.runtime.engine.leader import LeaderElection
from tests.engines import DEVICE, complete, engine_of, greedy, metric, run, small_llm

LONG = greedy(20_000)  # minutes, if a test waited for it


@pytest.fixture(scope="module")
def long_model(checkpoint):
    return {"folder": checkpoint("qwen3"), "hf_overrides": {"max_position_embeddings": 20_480}}


@pytest.mark.parametrize("backend", ["uni", pytest.param("mp", marks=pytest.mark.slow)])
def test_short_calls_and_streams_pass_a_long_call(long_model, llm, backend):
    expected = complete(llm, "The tide", greedy(20))
    options = {"max_model_len": 20_480, "distributed_executor_backend": backend}
    with ThreadPoolExecutor(1) as threads, small_llm(**long_model, **options) as shared:
        long_call = threads.submit(run, shared, "a", LONG)
        while not metric(shared, "generation_tokens"):
            assert not long_call.done(), long_call.result()

        assert complete(shared, "The tide", greedy(1)).token_ids == expected.token_ids[:1]
        assert "".join(shared.stream("The tide", greedy(20))) == expected.text
        ((_, unordered),) = shared.generate_unordered([("The tide", greedy(20))])
        assert unordered.outputs[0] == expected
        assert not long_call.done()
    with pytest.raises(RuntimeError, match="closed"):
        long_call.result()


def test_many_threads_stream_and_generate_at_once(llm):
    def call(index):
        if index % 2:
            return "".join(llm.stream(f"Notice {index}", greedy(5 + index)))
        return complete(llm, f"Notice {index}", greedy(5 + index)).text

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(call, range(36))) == list(map(call, range(36)))


class Interrupt(LogitsProcessor):
    """Raises what Ctrl-C does, in the thread that runs the step, once a second request runs."""

    def wanted_by(self, params):
        return bool(params.extra_args)

    def admit(self, slot, params):
        if params.extra_args.pop("once", None):
            raise KeyboardInterrupt

    def apply(self, scores, rows):
        pass


def test_a_follower_takes_over_from_an_interrupted_leader(long_model, llm):
    options = {"max_model_len": 20_480, "logits_processors": [Interrupt]}
    with ThreadPoolExecutor(1) as threads, small_llm(**long_model, **options) as shared:
        leader = threads.submit(run, shared, "a", LONG)
        while not metric(shared, "generation_tokens"):
            assert not leader.done(), leader.result()
        output = complete(shared, "The tide", greedy(extra_args={"once": True}))
        assert isinstance(leader.exception(), KeyboardInterrupt)
    assert output == complete(llm, "The tide", greedy())


def test_a_leader_that_never_stepped_down_is_replaced():
    election, led = LeaderElection(), threading.Event()
    election._leader = -1  # what Ctrl-C leaves if it comes in the leader's `finally`
    election.lead_or_follow(led.is_set, led.set)
    assert led.is_set()


def test_an_interrupt_as_a_request_ends_does_not_lose_it(llm, monkeypatch):
    expected = complete(llm, "The tide", greedy(3))
    jobs = llm.generate_unordered([("a", greedy(1)), ("The tide", greedy(3))])
    next(jobs)

    def interrupted(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(engine_of(llm).core.output_processor.totals, "count_request", interrupted)
    with pytest.raises(KeyboardInterrupt):
        complete(llm, "b", greedy(50))
    assert next(jobs)[1].outputs[0] == expected


@pytest.mark.slow
def test_sleep_during_another_threads_call_leaves_workers_usable(long_model, llm):
    options = {"max_model_len": 20_480, "tensor_parallel_size": 2, "enable_sleep_mode": True}
    devices = [0, 0] if DEVICE == "cuda" else None
    with (
        ThreadPoolExecutor(1) as threads,
        small_llm(**long_model, **options, devices=devices) as shared,
    ):
        long_call = threads.submit(run, shared, "a", LONG)
        while not metric(shared, "generation_tokens"):
            assert not long_call.done(), long_call.result()
        shared.sleep()
        with pytest.raises(RuntimeError, match="asleep"):
            long_call.result()
        shared.wake_up()
        assert complete(shared, "The tide", greedy()) == complete(llm, "The tide", greedy())
