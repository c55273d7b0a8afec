"""Kernels alone: their speed, and the search for their tiles."""
