"""The type of each `Platform` operation. mypy checks every kernel and reference against it.

Parameters are positional-only, so a user's function may name them as it likes. Each operation's
PyTorch reference is its full specification. A function that returns None writes into its arguments.
"""
