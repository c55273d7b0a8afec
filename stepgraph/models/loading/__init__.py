"""Reading a checkpoint: its files, configs and weights."""
