"""The `stepgraph` command. Torch is imported only by the commands that load a model."""
