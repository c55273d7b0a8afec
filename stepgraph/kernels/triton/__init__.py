"""Triton kernels. Each launcher has the signature and the meaning of its twin.

Grids depend on buffer shapes alone and lengths are read on the device, so all can be captured.
"""
