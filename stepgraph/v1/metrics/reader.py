"""The import path `vllm.v1.metrics.reader`."""

from stepgraph.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
