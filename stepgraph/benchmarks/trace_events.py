"""Reading the profiler's trace: which piece and operation each kernel belongs to."""

import bisect
import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepgraph.compile.dumps.report import KernelTime

Event = dict[str, Any]
"""In Chrome's trace format: `ts` and `dur` are microseconds, and `cat` is its kind."""

_STEP = "stepgraph: launch"
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_CACHED_ATTENTIONS = ("stepgraph::attention", "stepgraph::latent_attention")
_READ_INPUTS_WHOLE = (
    "stepgraph::project",
    "stepgraph::add_and_project",
    "stepgraph::project_groups",
    "stepgraph::router_logits",
    "aten::linear",
    "aten::mm",
    "aten::addmm",
)
_ITEM_BYTES = {
    "float": 4,
    "int": 4,
    "c10::BFloat16": 2,
    "c10::Half": 2,
    "c10::Float8_e4m3fn": 1,
    "signed char": 1,
    "unsigned char": 1,
}
_OWN_TIME = "generated code and Python"


class _Site(NamedTuple):
    """A place in a forward, which is the same for each layer."""

    place: str
    operation: str
    occurrence: int = 0
    """Among a piece's operations of that name."""


class _Intervals:
    """The outermost of some events, to look up by time."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.events: list[Event] = []
        for event in sorted(events, key=lambda x: (x["ts"], -x["dur"])):
            if not self.events or event["ts"] >= _end(self.events[-1]):
                self.events.append(event)

    def at(self, time: float) -> Event | None:
        index = bisect.bisect_right(self.events, time, key=lambda event: event["ts"]) - 1
        return self.events[index] if index >= 0 and time < _end(self.events[index]) else None


def kernel_times(
    events: list[Event],
    steps: slice,
    kv_cache_bytes: int,
    bytes_per_second: float,
    state_bytes: Mapping[str, int] | None = None,
) -> list[KernelTime]:
    """Averages over the trace's `steps`. On a CPU, an operation counts as one kernel.

    `state_bytes` is the recurrent state that a step reads, by the name of the operation.
    """
    events = [event for event in events if event.get("ph") == "X"]
    ranges = [event for event in events if event.get("cat") == "user_annotation"]
    chosen = _Intervals(_Intervals([x for x in ranges if x["name"] == _STEP]).events[steps])
    pieces = _Intervals(
        [x for x in ranges if x["name"].startswith("piece ") and chosen.at(x["ts"])]
    )
    operations = _Intervals([x for x in events if _is_operation(x) and chosen.at(x["ts"])])
    sites = _sites(operations, pieces)

    durations: dict[tuple[_Site, str], list[float]] = collections.defaultdict(list)
    is_gpu = any(event.get("cat") == "kernel" for event in events)
    work = _gpu_work(events) if is_gpu else _cpu_work(operations, pieces)
    for time, name, duration in work:
        if chosen.at(time):
            operation = operations.at(time) if name != _OWN_TIME else None
            piece = pieces.at(time)
            site = sites[id(operation)] if operation else _Site(piece["name"] if piece else "", "")
            durations[site, name].append(duration)

    num_steps = len(chosen.events)
    floors: dict[_Site, float] = collections.defaultdict(float)
    cache_bytes = dict.fromkeys(_CACHED_ATTENTIONS, kv_cache_bytes) | dict(state_bytes or {})
    num_calls = collections.Counter(operation["name"] for operation in operations.events)
    for operation in operations.events:
        name = operation["name"]
        if name in _READ_INPUTS_WHOLE:
            floors[sites[id(operation)]] += _input_bytes(operation) / num_steps
        elif name in cache_bytes:  # its layers may be in different pieces
            floors[sites[id(operation)]] += cache_bytes[name] / num_calls[name]

    rows = []
    # An operation's floor goes to its longest kernel, which is the one that reads the weights.
    for (site, name), each in sorted(durations.items(), key=lambda item: -sum(item[1])):
        floor = floors.pop(site, None)
        rows.append(
            KernelTime(
                place=site.place,
                operation=site.operation + (f" #{site.occurrence + 1}" if site.occurrence else ""),
                kernel=name if name != site.operation else "",
                calls=len(each) / num_steps,
                microseconds=sum(each) / num_steps,
                floor_microseconds=floor / bytes_per_second * 1e6 if floor else None,
            )
        )
    return rows


def _is_operation(event: Event) -> bool:
    """Inductor's wrappers are listed as operations too, and have no namespace."""
    return event.get("cat") == "cpu_op" and "::" in event["name"]


def _sites(operations: _Intervals, pieces: _Intervals) -> dict[int, _Site]:
    """By the `id` of each operation's event."""
    sites = {}
    counts: collections.Counter[tuple[int, str]] = collections.Counter()
    for operation in operations.events:
        name = operation["name"]
        if piece := pieces.at(operation["ts"]):
            sites[id(operation)] = _Site(piece["name"], name, counts[id(piece), name])
            counts[id(piece), name] += 1
        else:
            sites[id(operation)] = _Site(
                "between pieces" if name.startswith("stepgraph") else "", name
            )
    return sites


def _gpu_work(events: list[Event]) -> Iterator[tuple[float, str, float]]:
    """When the host launched each kernel, its name, and its time on the GPU."""
    launched = {x["args"]["correlation"]: x["ts"] for x in events if x.get("cat") in _LAUNCHES}
    for event in events:
        if event.get("cat") in _ON_GPU and event["args"]["correlation"] in launched:
            name = event["name"].removeprefix("void ").partition("<")[0]  # without its template
            yield launched[event["args"]["correlation"]], name, event["dur"]


def _cpu_work(operations: _Intervals, pieces: _Intervals) -> Iterator[tuple[float, str, float]]:
    """The profiler does not see Inductor's C++ kernels, so they are what is left of a piece."""
    own_times = {id(piece): piece["dur"] for piece in pieces.events}
    for operation in operations.events:
        yield operation["ts"], operation["name"], operation["dur"]
        if piece := pieces.at(operation["ts"]):
            own_times[id(piece)] -= operation["dur"]
    for piece in pieces.events:
        yield piece["ts"], _OWN_TIME, own_times[id(piece)]


def _input_bytes(operation: Event) -> int:
    inputs = zip(operation["args"]["Input Dims"], operation["args"]["Input type"], strict=True)
    return sum(
        math.prod(shape) * _ITEM_BYTES[kind] for shape, kind in inputs if kind in _ITEM_BYTES
    )


def _end(event: Event) -> float:
    return event["ts"] + event["dur"]
