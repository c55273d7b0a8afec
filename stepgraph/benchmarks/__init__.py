"""Timing an engine: what the latency suites, their pytest fixtures and `stepgraph bench` share."""
