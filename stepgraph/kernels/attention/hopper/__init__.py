"""Attention on Hopper, in Gluon. `prefill.py` and `mla_decode.py` are the kernels."""
