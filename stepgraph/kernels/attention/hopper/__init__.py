"""Prefill and shared-prefix attention on Hopper, in Gluon. `prefill.py` is the place to start."""
