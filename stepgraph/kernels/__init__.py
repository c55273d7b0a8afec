"""The engine's operations: each is a Triton kernel and a PyTorch twin behind one signature."""
