"""The engine loop, and all that it drives: scheduling, the runner, sampling and text."""
