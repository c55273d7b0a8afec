"""The commands that a worker carries out. All ranks of a replica get the same, in one order."""

import random
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stepgraph.outputs import RequestOutput
from stepgraph.runtime.assembly.template import RankTemplate
from stepgraph.runtime.distributed.topology import Topology, collective_timeout, raise_on_all
from stepgraph.runtime.engine.feature import EngineNotReadyError
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import EngineInfo, Method
from stepgraph.runtime.executors.uniproc import UniprocExecutor
from stepgraph.runtime.executors.worker_setup import WorkerSetup
from stepgraph.runtime.request import Request, SequenceDelta

_STEPS_PER_RUN = 16
"""Then the worker looks for commands. Ranks must stop at the same step, so it is no time span."""


@dataclass(frozen=True)
class WorkerOutputs:
    """What a `run` command produced, by request id."""

    finished: dict[int, RequestOutput]
    deltas: list[tuple[int, SequenceDelta]]
    not_ready: str | None
    """Why no step could run, as when another thread has put the engine to sleep."""


class WorkerCommands:
    """Owns a worker's engine, and its requests by the ids that the parent gave them."""

    _executor: UniprocExecutor

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._ids: dict[Request, int] = {}
        self._streamed: set[int] = set()
        self._output_queue: deque[Request] = deque()
        self._delta_queue: deque[tuple[Request, SequenceDelta]] = deque()
        self._all_are_ready = True  # until a call, which may go another way on another rank

    def start(self, setup: WorkerSetup, rendezvous_file: str) -> EngineInfo:
        self._enter_process(setup, rendezvous_file, setup.rank, setup.config.world_size)
        return self._build(setup)

    def prepare(self, raw_requests: dict[int, RawRequest], streamed: bool) -> dict[int, Any]:
        """Returns the `prompt` and `prompt_token_ids` of each streamed request."""
        prompts = {}
        requests = self._executor.prepare(list(raw_requests.values()), streamed)
        for request_id, request in zip(raw_requests, requests, strict=True):
            self._requests[request_id] = request
            self._ids[request] = request_id
            if streamed:
                self._streamed.add(request_id)
                prompts[request_id] = (request.prompt, request.prompt_token_ids)
        return prompts

    def run(self, submitted: list[int], aborted: list[int], take_steps: bool) -> WorkerOutputs:
        driver = self._executor.engine.driver
        streamed = [self._requests[x] for x in submitted if x in self._streamed]
        others = [self._requests[x] for x in submitted if x not in self._streamed]
        self._executor.submit(streamed, self._output_queue, self._delta_queue)
        self._executor.submit(others, self._output_queue)
        driver.abort([self._forget(x) for x in aborted if x in self._requests])
        if not take_steps:
            return self._take_outputs()
        try:
            self._require_all_ready()
        except EngineNotReadyError as error:  # raising would tell the parent that a step has failed
            return self._take_outputs(not_ready=str(error))
        driver.run_steps(_STEPS_PER_RUN, self._has_outputs_to_send)
        return self._take_outputs()

    def call(self, method: Method, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._all_are_ready = False
        # Every replica gets these calls, whereas a user's function may update only some.
        if method in ("load_weights", "reload_weights", "add_lora"):
            keywords = keywords | {"on_all_replicas": True}
        return self._executor.collective_rpc(method, *arguments, **keywords)[0]

    def _enter_process(
        self, setup: WorkerSetup, rendezvous_file: str, index: int, size: int
    ) -> None:
        """`index` and `size` are those of torch's default process group."""
        setup.code.register()
        if setup.device is not None:
            torch.cuda.set_device(setup.device)
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(rendezvous_file, size),
            rank=index,
            world_size=size,
            timeout=collective_timeout(setup.config),
        )

    def _build(
        self,
        setup: WorkerSetup,
        topology: Topology | None = None,
        template: RankTemplate | None = None,
    ) -> EngineInfo:
        config = setup.config
        replica, rank_in_replica = divmod(setup.rank, config.ranks_per_replica)
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):  # for the user's own code
            set_seed((config.seed + replica) % 2**32)
        self._executor = UniprocExecutor(config, True, topology, template)
        # The last rank is in the last pipeline stage, which has the logprobs.
        self._sends_outputs = rank_in_replica == config.ranks_per_replica - 1
        self._may_stop_early = self._executor.engine.topology.lockstep_group is None
        return self._executor.info

    def _require_all_ready(self) -> None:
        """A step would wait forever for a rank that, say, had no memory to wake up in."""
        engine = self._executor.engine
        with raise_on_all(None if self._all_are_ready else engine.topology.model_group):
            engine.core.require_ready()
        self._all_are_ready = True

    def _has_outputs_to_send(self) -> bool:
        """Replicas in lockstep must all take as many steps, whatever each has finished."""
        has_output = self._executor.has_output(self._output_queue)
        return self._may_stop_early and bool(has_output or self._delta_queue)

    def _take_outputs(self, not_ready: str | None = None) -> WorkerOutputs:
        outputs = WorkerOutputs({}, [], not_ready)
        while self._delta_queue:
            request, delta = self._delta_queue.popleft()
            if self._sends_outputs and request in self._ids:
                outputs.deltas.append((self._ids[request], delta))
        while self._executor.has_output(self._output_queue):
            request = self._output_queue.popleft()
            if request not in self._ids:  # it was aborted
                continue
            request_id = self._ids[request]
            self._forget(request_id)
            if self._sends_outputs:
                outputs.finished[request_id] = self._executor.output_of(request)
        return outputs

    def _forget(self, request_id: int) -> Request:
        self._streamed.discard(request_id)
        request = self._requests.pop(request_id)
        del self._ids[request]
        return request
