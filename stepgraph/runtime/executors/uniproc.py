"""An engine in this process: the only one, or one rank of several."""

import contextlib
import gc
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.config import EngineConfig
from stepgraph.runtime.assembly.build import Assembly, build
from stepgraph.runtime.assembly.explain import explanation
from stepgraph.runtime.engine.closable_lock import CLOSED
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.engine.request_outputs import embedding_output, request_output
from stepgraph.runtime.executors.executor import Executor, Facts
from stepgraph.runtime.multimodal.images import Images
from stepgraph.runtime.request import Request


class UniprocExecutor(Executor):
    def __init__(self, config: EngineConfig) -> None:
        self._held = [build(config)]  # closing empties it, so nothing else may keep the assembly
        limits, defaults = self.parts.plan.limits, self.parts.defaults
        modality = self.parts.modality
        self.facts = Facts(
            max_model_len=limits.max_model_len,
            capacity=limits.max_num_seqs,
            default_sampling=defaults.sampling,
            generates=limits.generates,
            modality=modality.name if modality else None,
            chat_template=modality.chat_template if modality else None,
            image_token=modality.image_token if isinstance(modality, Images) else None,
        )

    @property
    def parts(self) -> Assembly:
        try:
            return self._held[0]
        except IndexError:
            raise RuntimeError(CLOSED) from None

    def prepare(self, jobs: Sequence[RawRequest], streamed: bool = False) -> list[Request]:
        parts = self.parts
        parts.engine.require_ready()
        adapted = any(job.lora for job in jobs)  # all else, every rank judges alike
        together = parts.topology.refusing_together() if adapted else contextlib.nullcontext()
        # Many new requests would set off collections of the whole heap, and none is garbage.
        with parts.engine.phase("stepgraph: check and tokenize"), together, gc_disabled():
            requests = parts.intake.requests(jobs)
        for request in requests if streamed else ():
            if request.params.n != 1:
                raise ValueError("stream gives one completion, so n must be 1")
            if request.params.max_tokens == 0:
                raise ValueError("stream gives text, so max_tokens must be at least 1")
            if request.sequences[0].text is None:
                raise ValueError("stream gives text, so it needs a tokenizer and detokenize=True")
            request.sequences[0].is_streamed = True
        return requests

    def submit(self, tickets: Sequence[Request], finished: deque[Request]) -> None:
        for request in tickets:
            request.on_finish = finished.append
        self.parts.engine.submit(sorted(tickets, key=_longest_first))

    def next_output(self, finished: deque[Request]) -> tuple[Request, Any]:
        if len(finished) < 2:  # the last waits for the engine, which another thread may be driving
            self.parts.engine.run_until(lambda: finished)
        request = finished.popleft()
        scored = request.params.prompt_logprobs is not None or request.sequences[0].logprobs
        output = self.output_of(request)
        if scored and (stages := self.parts.topology.stages):  # only the last stage has logits
            output = stages.everyones(output if stages.index == stages.size - 1 else None)[-1]
        return request, output

    def output_of(self, request: Request) -> Any:
        """Once for each request, when it has finished."""
        with self.parts.engine.phase("stepgraph: build outputs"):
            output = (
                embedding_output(request)
                if request.pooling
                else request_output(request, self.parts.tokenizer)
            )
        request.sequences = []  # they point back, so its media would wait for the garbage collector
        return output

    def text_after(self, ticket: Request, start: int) -> str:
        text = ticket.sequences[0].text
        assert text is not None, "prepare has checked"
        self.parts.engine.run_until(lambda: ticket.finished or text.settled_length() > start)
        return text.text[start : text.settled_length()]

    def end_call(self, tickets: Sequence[Request]) -> None:
        engine, topology = self.parts.engine, self.parts.topology
        cut_short = topology.stages and not all(request.finished for request in tickets)
        engine.abort(tickets)
        if cut_short:  # steps in flight still have messages to exchange
            engine.run_until(lambda: True)
        if topology.lockstep:
            engine.keep_company()

    def tokenizer(self) -> Any:
        return self.parts.tokenizer

    def call(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        if method == "explain":
            return [explanation(self.parts)]
        return [getattr(self.parts.controls, method)(*arguments, **keywords)]

    def close(self) -> None:
        self.parts.engine.lock.close(self._free)

    def _free(self) -> None:
        device = self.parts.plan.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # steps that ran ahead still use the memory
        self._held.pop().cleanup.close()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _longest_first(request: Request) -> float:
    """A call lasts until its last request ends, so those that may run longest start first."""
    max_tokens = request.params.max_tokens
    return -math.inf if max_tokens is None else -max_tokens
