"""Plain PyTorch versions of every operation: the CPU back end, and the kernels' specification."""
