"""Hyper-connections: several residual streams, which each sublayer reads, mixes and writes."""
