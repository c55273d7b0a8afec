"""What `AsyncLLM` and its engine's process tell each other.

Each command has an id, greater than all before it. The engine sends lists of `Event`s, and
`NextTokens`.
"""

from typing import Any, NamedTuple

import numpy as np

ENGINE = -1
"""The id of events about the engine itself: its start, its size and its death."""


class Add(NamedTuple):
    """Run some requests, if all of them are valid."""

    id: int
    raw_requests: bytes


class Abort(NamedTuple):
    id: int
    """Of the `Add`."""


class Call(NamedTuple):
    """Call a method on every rank."""

    id: int
    call: bytes
    """The method, its arguments and its keywords."""
    between_steps: bool = True


class Pause(NamedTuple):
    """Hold the requests that are added later. The reply comes once no step runs."""

    id: int
    drains: bool
    """Whether earlier requests first run to their end, or stay as they are."""


class Resume(NamedTuple):
    id: int


class Scale(NamedTuple):
    """Change the number of replicas. Its `Scaled` comes before the reply."""

    id: int
    arguments: bytes
    """The number, and the drain timeout."""


Command = Add | Abort | Call | Pause | Resume | Scale


class Accepted(NamedTuple):
    """The requests of an `Add` are valid."""

    prompts: list[tuple[str | None, np.ndarray]]
    """The text and the token ids of each one that generates."""


class Scaled(NamedTuple):
    """About the engine itself, so that it is heard even if nobody awaits the reply."""

    num_replicas: int


class Reply(NamedTuple):
    result: bytes


class Failure(NamedTuple):
    error: bytes


Event = tuple[int, int, Any]
"""A command's id, the position of a request in it, and one of:

`Accepted`, `Scaled`, `Reply`, `Failure`, a request's output, or the fields of a `SequenceDelta`.
Those are a plain tuple, which is pickled several times faster, and with logprobs every token
has one.
"""


class NextTokens(NamedTuple):
    """Deltas with nothing but tokens, as columns: objects for each would bound the reader."""

    ids: tuple[int, ...]
    positions: tuple[int, ...]
    sequence_indices: tuple[int, ...]
    starts: tuple[int, ...]
    token_ids: tuple[int, ...]
