"""What an engine has done so far, as `LLM.get_metrics` reports it."""

import bisect
import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stepgraph.outputs import RequestMetrics

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]

_BUCKET_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
)
_BUCKET_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_EPLB_PREFIX = "stepgraph:eplb_"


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


class _Buckets:
    """Owns a histogram's count for each bucket. The last bucket has no upper bound."""

    def __init__(self, bounds: Sequence[float] = _BUCKET_SECONDS) -> None:
        self._bounds = bounds
        self._counts = np.zeros(len(bounds) + 1, np.int64)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_all(self, values: np.ndarray) -> None:
        buckets = np.searchsorted(self._bounds, values)
        self._counts += np.bincount(buckets, minlength=len(self._counts))
        self._sum += float(values.sum())

    def histogram(self, name: str) -> Histogram:
        totals = self._counts.cumsum().tolist()
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], totals, strict=True))
        return Histogram(name, labels={}, count=totals[-1], sum=self._sum, buckets=buckets)


@dataclass
class SpecDecodeStats:
    """Owns the counters of speculative decoding."""

    by_position: list[int]
    """For each draft position, how often its token was accepted."""
    drafts: int = 0
    draft_tokens: int = 0

    def count(self, drafted: list[int], accepted: list[int]) -> None:
        """Count one verify step. Each list has a number of tokens for each sequence."""
        self.drafts += len(drafted) - drafted.count(0)
        self.draft_tokens += sum(drafted)
        for num_accepted in accepted:
            for position in range(num_accepted):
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
class SharedPrefixStats:
    """Owns the counters of shared-prefix attention. Both count one layer's cached tokens."""

    decode_kv_tokens: int = 0
    """What decode rows have attended to, summed over rows and steps."""
    saved_tokens: int = 0
    """How many of those needed no read of their own."""

    def report(self) -> list[Metric]:
        return [
            Counter("stepgraph:decode_kv_tokens", {}, self.decode_kv_tokens),
            Counter("stepgraph:shared_prefix_saved_tokens", {}, self.saved_tokens),
        ]


@dataclass
class EPLBStats:
    """Owns the figures of load balancing. The ranks of a stage, in all replicas, have the same."""

    stage: int
    windows: int = 0
    moved_experts: int = 0
    balancedness: float = 1.0
    """Of the last window, before any expert moved for it."""

    def report(self, placed_balancedness: float) -> list[Metric]:
        labels = {"stage": str(self.stage)}
        counters: list[Metric] = [
            Counter(f"{_EPLB_PREFIX}windows", labels, self.windows),
            Counter(f"{_EPLB_PREFIX}moved_experts", labels, self.moved_experts),
        ]
        if not self.windows:
            return counters
        return [
            *counters,
            Gauge(f"{_EPLB_PREFIX}balancedness", labels, self.balancedness),
            Gauge(f"{_EPLB_PREFIX}placed_balancedness", labels, placed_balancedness),
        ]


@dataclass
class EngineStats:
    """Owns an engine's token counters, finish reasons and latency histograms."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    finish_reasons: collections.Counter[str] = field(default_factory=collections.Counter)
    queue_time: _Buckets = field(default_factory=_Buckets)
    first_token: _Buckets = field(default_factory=_Buckets)
    inter_token: _Buckets = field(default_factory=_Buckets)
    """Only of streamed requests, since nobody sees the others' tokens arrive."""
    latency: _Buckets = field(default_factory=_Buckets)
    prompt_lengths: _Buckets = field(default_factory=lambda: _Buckets(_BUCKET_TOKENS))
    output_lengths: _Buckets = field(default_factory=lambda: _Buckets(_BUCKET_TOKENS))

    def count_prompt(self, tokens: int, cached: int) -> None:
        self.prompt_tokens += tokens
        self.cached_tokens += cached

    def count_request(self, metrics: RequestMetrics, num_prompt_tokens: int) -> None:
        if metrics.first_scheduled_time is not None:
            self.queue_time.add(metrics.first_scheduled_time - metrics.arrival_time)
            self.prompt_lengths.add(num_prompt_tokens)
            self.output_lengths.add(metrics.num_generation_tokens)
        if metrics.time_to_first_token is not None and metrics.finished_time is not None:
            self.first_token.add(metrics.time_to_first_token)
            self.latency.add(metrics.finished_time - metrics.arrival_time)

    def report(self, preemptions: int, running: int, waiting: int, usage: float) -> list[Metric]:
        finished = [
            Counter(
                "stepgraph:request_success",
                labels={"finished_reason": reason},
                value=self.finish_reasons[reason],
            )
            for reason in ("stop", "length", "abort", "error")
        ]
        return [
            Counter("stepgraph:prompt_tokens", {}, self.prompt_tokens),
            Counter("stepgraph:generation_tokens", {}, self.generation_tokens),
            Counter("stepgraph:prefix_cache_queries", {}, self.prompt_tokens),
            Counter("stepgraph:prefix_cache_hits", {}, self.cached_tokens),
            Counter("stepgraph:num_preemptions", {}, preemptions),
            *finished,
            Gauge("stepgraph:num_requests_running", {}, running),
            Gauge("stepgraph:num_requests_waiting", {}, waiting),
            Gauge("stepgraph:kv_cache_usage_perc", {}, usage),
            self.first_token.histogram("stepgraph:time_to_first_token_seconds"),
            self.latency.histogram("stepgraph:e2e_request_latency_seconds"),
            self.inter_token.histogram("stepgraph:inter_token_latency_seconds"),
            self.queue_time.histogram("stepgraph:request_queue_time_seconds"),
            self.prompt_lengths.histogram("stepgraph:request_prompt_tokens"),
            self.output_lengths.histogram("stepgraph:request_generation_tokens"),
        ]


def merge_reports(reports: list[list[Metric]], ranks_per_replica: int = 1) -> list[Metric]:
    """Combine the ranks' reports, one for each replica: average the fractions, and add the rest.

    Each metric comes under our name and then under vLLM's, by which programs written for it look.
    """
    of_replicas = [
        [x for x in report if not x.name.startswith(_EPLB_PREFIX)]
        for report in reports[::ranks_per_replica]
    ]
    of_stages = {
        (x.name, x.labels["stage"]): x
        for report in reports
        for x in report
        if x.name.startswith(_EPLB_PREFIX)
    }
    ours = [_merge(metrics) for metrics in zip(*of_replicas, strict=True)]
    ours += of_stages.values()
    return ours + [replace(x, name=x.name.replace("stepgraph:", "vllm:")) for x in ours]


def with_totals_of(report: list[Metric], stopped: list[Metric]) -> list[Metric]:
    """Add what a replica had counted when it was stopped, so that no total ever falls."""
    totals = filter(_is_own_total, stopped)  # every report has these, in one order
    return [_merge((own, next(totals))) if _is_own_total(own) else own for own in report]


def _is_own_total(metric: Metric) -> bool:
    return not (isinstance(metric, Gauge) or metric.name.startswith(_EPLB_PREFIX))


def _merge(metrics: tuple[Metric, ...]) -> Metric:
    """`metrics` holds the same metric from each replica."""
    first = metrics[0]
    totals: dict[str, Any] = {}
    for name in vars(first).keys() - {"name", "labels"}:
        values = [getattr(metric, name) for metric in metrics]
        if isinstance(values[0], dict):
            totals[name] = {key: sum(buckets[key] for buckets in values) for key in values[0]}
        elif isinstance(values[0], list):
            totals[name] = [sum(column) for column in zip(*values, strict=True)]
        elif first.name.endswith("perc"):
            totals[name] = sum(values) / len(metrics)
        else:
            totals[name] = sum(values)
    return replace(first, **totals)
