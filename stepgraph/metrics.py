"""What an engine has done so far, as `LLM.get_metrics` reports it."""

import bisect
import collections
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from stepgraph.outputs import RequestMetrics

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Counter(Metric):
    value: int


@dataclass(frozen=True)
class Gauge(Metric):
    value: float


@dataclass(frozen=True)
class Vector(Metric):
    values: list[int]


@dataclass(frozen=True)
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """How many values were at most each bound."""


class _Durations:
    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(_SECONDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_SECONDS, seconds)] += 1
        self._sum += seconds

    def histogram(self, name: str) -> Histogram:
        bounds = ("+Inf" if bound == math.inf else str(bound) for bound in (*_SECONDS, math.inf))
        buckets = dict(zip(bounds, itertools.accumulate(self._counts), strict=True))
        return Histogram(name, {}, sum(self._counts), self._sum, buckets)


@dataclass
class Acceptance:
    by_position: list[int]
    """How often the first draft was kept, the second too, and so on."""
    drafts: int = 0
    draft_tokens: int = 0

    def count(self, drafted: list[int], accepted: list[int]) -> None:
        self.drafts += len(drafted) - drafted.count(0)
        self.draft_tokens += sum(drafted)
        for kept in accepted:
            for position in range(kept):
                self.by_position[position] += 1

    def report(self) -> list[Metric]:
        prefix = "stepgraph:spec_decode_num"
        return [
            Counter(f"{prefix}_drafts", {}, self.drafts),
            Counter(f"{prefix}_draft_tokens", {}, self.draft_tokens),
            Counter(f"{prefix}_accepted_tokens", {}, sum(self.by_position)),
            Vector(f"{prefix}_accepted_tokens_per_pos", {}, self.by_position.copy()),
        ]


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    finish_reasons: collections.Counter[str] = field(default_factory=collections.Counter)
    first_token: _Durations = field(default_factory=_Durations)
    latency: _Durations = field(default_factory=_Durations)

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached

    def count_request(self, metrics: RequestMetrics) -> None:
        if metrics.time_to_first_token is not None and metrics.finished_time is not None:
            self.first_token.add(metrics.time_to_first_token)
            self.latency.add(metrics.finished_time - metrics.arrival_time)

    def report(self, preemptions: int, running: int, waiting: int, usage: float) -> list[Metric]:
        return [
            Counter("stepgraph:prompt_tokens", {}, self.prompt_tokens),
            Counter("stepgraph:generation_tokens", {}, self.generation_tokens),
            Counter("stepgraph:prefix_cache_hits", {}, self.cached_tokens),
            Counter("stepgraph:num_preemptions", {}, preemptions),
            *(
                Counter("stepgraph:request_success", {"finished_reason": why}, count)
                for why in ("stop", "length", "abort", "error")
                for count in [self.finish_reasons[why]]
            ),
            Gauge("stepgraph:num_requests_running", {}, running),
            Gauge("stepgraph:num_requests_waiting", {}, waiting),
            Gauge("stepgraph:kv_cache_usage_perc", {}, usage),
            self.first_token.histogram("stepgraph:time_to_first_token_seconds"),
            self.latency.histogram("stepgraph:e2e_request_latency_seconds"),
        ]


def merged(reports: list[list[Metric]]) -> list[Metric]:
    """Of several replicas: shares are averaged, and all else is added."""
    if len(reports) == 1:
        return reports[0]
    return [_merge(same) for same in zip(*reports, strict=True)]


def _merge(same: tuple[Metric, ...]) -> Metric:
    totals: dict[str, Any] = {}
    for name in vars(same[0]).keys() - {"name", "labels"}:
        values = [getattr(metric, name) for metric in same]
        if isinstance(values[0], dict):
            totals[name] = {key: sum(x[key] for x in values) for key in values[0]}
        elif isinstance(values[0], list):
            totals[name] = [sum(column) for column in zip(*values, strict=True)]
        else:
            totals[name] = sum(values) / len(same) if same[0].name.endswith("perc") else sum(values)
    return replace(same[0], **totals)
