"""Sharding a model for one rank before its weights are loaded. Model files take no part in it."""
