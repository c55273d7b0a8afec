"""Plain PyTorch models over shared layers, and the loading of their checkpoints."""
