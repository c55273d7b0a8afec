"""The GEMM for long steps on Hopper, in Gluon."""
