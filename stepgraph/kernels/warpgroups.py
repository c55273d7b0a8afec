"""A warpgroup's sizes and layout, for the warp-specialized Gluon kernels."""

from triton.experimental.gluon import language as gl

WARPGROUP_THREADS = gl.constexpr(128)
WARPGROUP_M = gl.constexpr(64)
"""The rows of a `wgmma`: one consumer's half of a tile."""
ROW_MAJOR = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
"""For global memory: each thread takes 16 bytes at a time, and eight threads a 128-byte line."""
