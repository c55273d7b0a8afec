"""Quantized checkpoints: which scheme a config names, and loading its tensors into layers."""
