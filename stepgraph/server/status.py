"""The routes that say how the server is doing, and what it serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import prometheus_client
from prometheus_client import metrics_core
from prometheus_client.registry import Collector
from starlette.responses import Response

import stepgraph
from stepgraph.metrics import Counter, Gauge, Histogram, Metric, Vector
from stepgraph.server.backend import Backend
from stepgraph.server.responses import json_response


class Status:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def health(self) -> Response:
        """200, or 503 once the engine has died."""
        await self._backend.engine.check_health()
        return Response()

    async def version(self) -> Response:
        return json_response({"version": stepgraph.__version__})

    async def models(self) -> Response:
        """The model's names, and its adapters."""
        return json_response({"object": "list", "data": self._backend.models.describe()})

    async def model(self, name: str) -> Response:
        models = self._backend.models
        models.find(name)
        return json_response(next(x for x in models.describe() if x["id"] == name))

    async def metrics(self) -> Response:
        """The engine's metrics for Prometheus, under vLLM's names."""
        labels = {"model_name": self._backend.models.names[0], "engine": "0"}
        report = _Report(await self._backend.engine.get_metrics(), labels)
        text = prometheus_client.generate_latest(report)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@dataclass
class _Report(Collector):
    metrics: list[Metric]
    labels: dict[str, str]

    def collect(self) -> Iterator[metrics_core.Metric]:
        families: dict[str, Any] = {}
        for metric in self.metrics:
            if not metric.name.startswith("vllm:"):
                continue
            labels = self.labels | metric.labels
            if metric.name not in families:
                families[metric.name] = _family(metric, list(labels))
            family = families[metric.name]
            values = list(labels.values())
            match metric:
                case Counter() | Gauge():
                    family.add_metric(values, metric.value)
                case Histogram():
                    family.add_metric(values, list(metric.buckets.items()), metric.sum)
                case Vector():
                    for position, value in enumerate(metric.values):
                        family.add_metric([*values, str(position)], value)
        return iter(families.values())


def _family(metric: Metric, labels: list[str]) -> metrics_core.Metric:
    kind = {
        Counter: metrics_core.CounterMetricFamily,
        Vector: metrics_core.CounterMetricFamily,
        Gauge: metrics_core.GaugeMetricFamily,
        Histogram: metrics_core.HistogramMetricFamily,
    }[type(metric)]
    description = metric.name.removeprefix("vllm:").replace("_", " ")
    if isinstance(metric, Vector):
        labels = [*labels, "position"]
    return kind(metric.name, description, labels=labels)
