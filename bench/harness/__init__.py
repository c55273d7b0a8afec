"""Checkpoints, engines and workloads that the other tools share."""
