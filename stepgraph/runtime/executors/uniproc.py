"""An engine in this process: the only one, or one rank of several."""

import contextlib
import gc
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.config import CompilationMode, EngineConfig
from stepgraph.runtime.assembly.build import build
from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.assembly.template import RankTemplate
from stepgraph.runtime.assembly.worker import RankWorker, call_worker, worker_class
from stepgraph.runtime.distributed.topology import Topology
from stepgraph.runtime.engine.closable_lock import CLOSED
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import EngineInfo, Executor, Method
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.request import Request, SequenceDelta
from stepgraph.runtime.text.tokenizer import Tokenizer


class UniprocExecutor(Executor[Request]):
    """Owns an engine and its memory. The calling threads run its steps."""

    def __init__(
        self,
        config: EngineConfig,
        is_worker: bool = False,
        topology: Topology | None = None,
        template: RankTemplate | None = None,
    ) -> None:
        """The arguments are those of `build`."""
        make_worker = worker_class(config.worker_extension_cls)
        # Closing drops these references to free the memory, so nothing else may keep the engine.
        self._engine: Engine | None = build(config, is_worker, topology, template)
        self._worker: RankWorker | None = make_worker(self.engine)
        limits = self.engine.plan.limits
        modality = self.engine.modality
        self.info = EngineInfo(
            architecture=self.engine.plan.architecture,
            dtype=self.engine.plan.dtype,
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            default_sampling=self.engine.defaults.sampling,
            eos_ids=self.engine.defaults.eos_ids,
            generates=limits.generates,
            pooling=self.engine.plan.pooling,
            modality=modality.name if modality else None,
            chat_template=modality.chat_template if modality else None,
            image_token=modality.image_token if modality else None,
            speech=self.engine.defaults.speech,
            is_compiled=self.engine.plan.compile.mode is not CompilationMode.NONE,
            quantizes_activations=self.engine.plan.quantizes_activations,
            weights=_describe_weights(self.engine.plan),
            num_replicas=config.data_parallel_size,
        )

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise RuntimeError(CLOSED)
        return engine

    def prepare(self, raw_requests: Sequence[RawRequest], streamed: bool = False) -> list[Request]:
        engine = self.engine
        engine.core.require_ready()
        has_lora = any(raw.lora for raw in raw_requests)  # a rank checks only its part of one
        with (
            engine.core.profiler_range("stepgraph: check and tokenize"),
            engine.topology.raise_on_all_ranks() if has_lora else contextlib.nullcontext(),
            # Many new requests would set off collections of the whole heap, and none is garbage.
            gc_disabled(),
        ):
            return engine.input_processor.process(raw_requests)

    def submit(
        self,
        requests: Sequence[Request],
        output_queue: deque[Request],
        delta_queue: deque[tuple[Request, SequenceDelta]] | None = None,
    ) -> None:
        for request in requests:
            request.output_queue = output_queue
            request.delta_queue = delta_queue
        self.engine.driver.submit(sorted(requests, key=_longest_first))

    def next_output(self, output_queue: deque[Request]) -> tuple[Request, Any]:
        # Enter the driver even for a last waiting output, so that `on_idle` runs before we return.
        if len(output_queue) < 2 or not self.has_output(output_queue):
            self.engine.driver.run_until(lambda: self.has_output(output_queue))
        request = output_queue.popleft()
        has_logprobs = request.prompt_logprobs is not None or request.sequences[0].logprobs
        output = self.output_of(request)

        stages = self.engine.topology.pipeline_group
        if has_logprobs and stages:  # only the last stage has logits
            is_last = stages.index == stages.size - 1
            output = stages.all_gather_object(output if is_last else None)[-1]
        return request, output

    def has_output(self, output_queue: deque[Request]) -> bool:
        """Steps go on while the first output waits for other work, such as a write to the disk."""
        try:
            first = output_queue[0]
        except IndexError:  # the queue's own thread may empty it while the leader asks
            return False
        if not first.feature_state or all(work.done() for work in self._awaited_by(first)):
            return True
        return not self.engine.core.has_unfinished_requests()

    def _awaited_by(self, request: Request) -> list[Future[None]]:
        features = self.engine.core.features
        return [work for feature in features if (work := feature.output_waits_for(request))]

    def output_of(self, request: Request) -> Any:
        """Once for each request, when it has finished."""
        if request.feature_state:
            for work in self._awaited_by(request):
                work.result()
        with self.engine.core.profiler_range("stepgraph: build outputs"):
            output = self.engine.task.output_of(request)
        request.sequences = []  # they point back, so its media would wait for the garbage collector
        return output

    def take_outputs(self, output_queue: deque[Request]) -> list[tuple[Request, Any]]:
        outputs = []
        while self.has_output(output_queue):
            request = output_queue.popleft()
            outputs.append((request, self.output_of(request)))
        return outputs

    def run_until(self, done: Callable[[], object]) -> None:
        self.engine.driver.run_until(done)

    def end_call(self, requests: Sequence[Request]) -> None:
        driver = self.engine.driver
        topology = self.engine.topology
        is_cut_short = not all(request.finished for request in requests)
        driver.abort(requests)
        if is_cut_short and topology.pipeline_group:  # steps in flight have messages to exchange
            driver.flush()
        if topology.lockstep_group:
            driver.serve_other_replicas()

    def tokenizer(self) -> Tokenizer | None:
        return self.engine.tokenizer

    def collective_rpc(self, method: Method, /, *arguments: Any, **keywords: Any) -> list[Any]:
        if (worker := self._worker) is None:
            raise RuntimeError(CLOSED)
        return [call_worker(worker, method, arguments, keywords)]

    def close(self) -> None:
        self.engine.driver.lock.close(self._free)

    def _free(self) -> None:
        device = self.engine.plan.device
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # steps that ran ahead still use the memory
        cleanup = self.engine.cleanup
        self._engine = None
        self._worker = None
        cleanup.close()
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()


def _describe_weights(plan: Plan) -> str:
    dtype = str(plan.dtype).removeprefix("torch.")
    quantized = f" ({plan.quantization})" if plan.quantization else ""
    return f"{dtype}{quantized} on {plan.device.type}"


def _longest_first(request: Request) -> float:
    """A call lasts until its last request ends, so those that may run longest start first."""
    max_tokens = request.sampling_params.max_tokens if request.sampling_params else None
    return -math.inf if max_tokens is None else -max_tokens
