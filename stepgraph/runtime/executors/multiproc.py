"""Local workers, one for each rank. The caller's process only hands out requests and watches."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from stepgraph.config import EngineConfig, checks
from stepgraph.kernels.platforms import registered_platforms
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import registered_models
from stepgraph.outputs import RequestOutput
from stepgraph.runtime.engine.closable_lock import ClosableLock
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.executors.executor import Executor
from stepgraph.runtime.executors.processes import Processes, Worker, command
from stepgraph.runtime.executors.service import Start
from stepgraph.runtime.interrupts import uninterrupted
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.runtime.weights.updates import checked_pairs

_CHARACTERS_A_TOKEN = 4
_PROMPT_TOKENS_FOR_ONE_OF_OUTPUT = 16


@dataclass(eq=False)
class _Replica:
    workers: list[Worker]
    load: float = 0.0
    running: int = 0
    submitted: list[int] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Crew:
    """Replicas that step together: all of them if they share experts, and else one."""

    replicas: list[_Replica]
    doing: str = ""

    @property
    def workers(self) -> list[Worker]:
        return [worker for replica in self.replicas for worker in replica.workers]


@dataclass(eq=False)
class _Ticket:
    key: int
    replica: _Replica
    load: float
    finished: deque["_Ticket"] | None = None
    text: str = ""
    output: RequestOutput | None = None


class MultiprocExecutor(Executor):
    def __init__(self, config: EngineConfig) -> None:
        self._config, devices, models = config, _devices(config), _own_models(config)
        self._lock, self._keys = ClosableLock(), itertools.count()
        self._tickets: dict[int, _Ticket] = {}
        self._aborts: deque[_Ticket] = deque()
        self._processes = Processes(config.world_size, config.distributed_timeout_seconds)
        workers, size = self._processes.workers, config.world_size // config.data_parallel_size
        self._replicas = [_Replica(workers[x : x + size]) for x in range(0, len(workers), size)]
        self._crews = [_Crew(self._replicas)]
        own = replace(config, distributed_executor_backend="external_launcher")
        platforms = {k: x for k, x in registered_platforms().items() if k == config.platform}
        shared = str(Path(self._processes.folder.name, "ranks")), models, platforms
        try:
            self._carry_out(
                lambda _, x: command("start", Start(own, x.rank, devices[x.rank], *shared)), "start"
            )
        except BaseException:
            self.close()
            raise
        facts = workers[0].result
        self.facts = replace(facts, capacity=facts.capacity * len(self._replicas))
        if not config.enable_expert_parallel:
            self._crews = [_Crew([replica]) for replica in self._replicas]

    def prepare(self, jobs: Sequence[RawRequest], streamed: bool = False) -> list[_Ticket]:
        with self._turn():
            shares: dict[_Replica, dict[int, RawRequest]] = {
                replica: {} for replica in self._replicas
            }
            keys, loads = [next(self._keys) for _ in jobs], list(map(self._load, jobs))
            planned = {replica: replica.load for replica in self._replicas}
            try:
                for load, key, job in sorted(
                    zip(loads, keys, jobs, strict=True), key=lambda x: -x[0]
                ):
                    replica = min(planned, key=planned.__getitem__)
                    self._tickets[key] = _Ticket(key, replica, load)
                    planned[replica], shares[replica][key] = planned[replica] + load, job
                given = {
                    x: command("prepare", dict(sorted(shares[x].items())), streamed) for x in shares
                }
                crews = [x for x in self._crews if any(map(shares.get, x.replicas))]
                self._carry_out(lambda replica, _: given[replica], "prepare", crews)
            except BaseException:
                self._aborts += filter(None, map(self._tickets.get, keys))
                raise
            return [self._tickets[key] for key in keys]

    def submit(self, tickets: Sequence[_Ticket], finished: deque[_Ticket]) -> None:
        with self._turn(), uninterrupted():
            for ticket in tickets:
                ticket.finished = finished
                ticket.replica.submitted.append(ticket.key)
                ticket.replica.running += 1
                ticket.replica.load += ticket.load

    def next_output(self, finished: deque[_Ticket]) -> tuple[_Ticket, RequestOutput]:
        self._run_until(lambda: finished)
        ticket = finished.popleft()
        assert ticket.output
        return ticket, ticket.output

    def text_after(self, ticket: _Ticket, start: int) -> str:
        self._run_until(lambda: ticket.output or len(ticket.text) > start)
        return ticket.text[start:]

    def end_call(self, tickets: Sequence[_Ticket]) -> None:
        self._aborts += (ticket for ticket in tickets if not ticket.output)

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def call(self, method: str, *arguments: Any, **keywords: Any) -> list[Any]:
        if method == "load_weights":
            arguments, keywords = (_on_host(*arguments, **keywords),), {}
        with self._turn():
            self._carry_out(lambda replica, _: self._run_command(replica, False), "run")
            given = command("call", method, arguments, keywords)
            self._carry_out(lambda *_: given, method)
            return [worker.result for worker in self._processes.workers]

    def close(self) -> None:
        self._lock.close(self._processes.close)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return None if self._config.skip_tokenizer_init else Tokenizer.load(self._config)

    def _load(self, job: RawRequest) -> float:
        """In tokens of output. It is a guess, from a job that has not been checked."""
        fields = job.prompt if isinstance(job.prompt, Mapping) else {"prompt": job.prompt}
        sizes = [
            checks.length("a prompt", x) / (_CHARACTERS_A_TOKEN if isinstance(x, str) else 1)
            for x in fields.values()
            if isinstance(x, Sequence) or bool(getattr(x, "shape", None))
        ]
        tokens, count = (getattr(job.params, name, None) for name in ("max_tokens", "n"))
        longest = self.facts.max_model_len
        tokens = min(tokens, longest) if isinstance(tokens, int) else longest
        prompt = max(sizes, default=0) / _PROMPT_TOKENS_FOR_ONE_OF_OUTPUT
        return prompt + tokens * (count if isinstance(count, int) and count > 0 else 1)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock.held():
            with uninterrupted():
                while self._aborts:
                    if ticket := self._retire(self._aborts.popleft().key):
                        ticket.replica.aborted.append(ticket.key)
            yield

    def _retire(self, key: int) -> _Ticket | None:
        ticket = self._tickets.pop(key, None)
        if ticket and ticket.finished is not None:
            ticket.replica.load -= ticket.load
            ticket.replica.running -= 1
        return ticket

    def _run_until(self, done: Callable[[], object]) -> None:
        while not done():
            with self._turn():
                if not done():
                    self._keep_running(self._crews)

    def _keep_running(self, crews: list[_Crew]) -> None:
        """Give those of `crews` that are idle their next turn, and listen to all for a moment."""
        for crew in crews:
            if not crew.doing and any(replica.running for replica in crew.replicas):
                self._ask(crew, lambda replica, _: self._run_command(replica, True), "run")
        self._listen([crew for crew in self._crews if crew.doing])

    def _run_command(self, replica: _Replica, steps: bool) -> bytes:
        return command("run", replica.submitted, replica.aborted, steps)

    def _carry_out(
        self,
        command_for: Callable[[_Replica, Worker], bytes],
        name: str,
        crews: list[_Crew] | None = None,
    ) -> None:
        crews = self._crews if crews is None else crews
        others = [crew for crew in self._crews if crew not in crews]
        while any(crew.doing for crew in crews):
            self._keep_running(others)
        for crew in crews:
            self._ask(crew, command_for, name)
        while any(crew.doing for crew in crews):
            self._keep_running(others)
        for worker in (worker for crew in crews for worker in crew.workers if worker.error):
            raise worker.error  # type: ignore[misc]

    def _ask(
        self, crew: _Crew, command_for: Callable[[_Replica, Worker], bytes], name: str
    ) -> None:
        commands = [
            (x, command_for(replica, x)) for replica in crew.replicas for x in replica.workers
        ]
        with uninterrupted():
            for worker, given in commands:
                self._processes.ask(worker, given, is_timed=name == "run")
            crew.doing = name
            for replica in crew.replicas if name == "run" else ():
                replica.submitted, replica.aborted = [], []

    def _listen(self, crews: list[_Crew]) -> None:
        self._lock.require_open()
        ready = self._processes.ready([worker for crew in crews for worker in crew.workers])
        with uninterrupted():
            for worker in ready:
                self._processes.listen(worker)
            for crew in crews:
                self._processes.check(crew.workers, may_refuse=crew.doing == "prepare")
                if not any(worker.asked_at for worker in crew.workers):
                    has_run, crew.doing = crew.doing == "run", ""
                    if has_run:
                        self._take_news(crew)

    def _take_news(self, crew: _Crew) -> None:
        if failed := [worker for worker in crew.workers if worker.error]:
            first = min(failed, key=lambda worker: worker.heard_at)
            if len(crew.workers) > 1:  # their steps no longer match
                self._processes.fail_with(first)
            raise first.error  # type: ignore[misc]
        for news in (replica.workers[-1].result for replica in crew.replicas):
            for key in news.texts.keys() & self._tickets.keys():
                self._tickets[key].text += news.texts[key]
            for key, output in news.outputs.items():
                if (ticket := self._retire(key)) and ticket.finished is not None:
                    ticket.output, output.request_id = output, str(key)
                    ticket.finished.append(ticket)


def _devices(config: EngineConfig) -> Sequence[int | None]:
    count = torch.cuda.device_count()
    if not count and not config.devices:
        return [None] * config.world_size
    devices = config.devices or range(config.world_size)
    if max(devices) >= count:
        raise ValueError(
            f"the parallel sizes and devices need {max(devices) + 1} GPUs, and there are {count}; "
            "ranks share a card only if you name it for each, as in devices=[0, 0]"
        )
    return devices


def _own_models(config: EngineConfig) -> dict[str, Any]:
    """Of the classes that the user has registered, those that the workers will need."""
    if not (registered := registered_models()):
        return {}
    configs = [Checkpoint(config.model, config.revision).config() | config.hf_overrides]
    if (drafts := config.speculative_config) and drafts.has_model and drafts.model:
        configs.append(Checkpoint(drafts.model, drafts.revision).config())
    named = [name for fields in configs for name in fields.get("architectures") or ()]
    return {name: kind for name, kind in registered.items() if name in named}


def _on_host(weights: Any) -> list[tuple[str, torch.Tensor]]:
    return [(name, x.to("cpu", copy=True)) for name, x in checked_pairs(weights)]
