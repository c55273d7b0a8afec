"""The engine's operations: each is a Triton kernel and a PyTorch reference behind one signature."""
