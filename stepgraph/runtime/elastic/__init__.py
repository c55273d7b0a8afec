"""Elastic scaling: changing the number of replicas of a running engine. Start at `executor.py`."""
