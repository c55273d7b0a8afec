"""What the scheduler asks of a feature whose inputs are prepared ahead of the steps."""

from typing import Protocol

from stepgraph.runtime.request import Sequence


class PrefillGate(Protocol):
    """Ends a prefill chunk before inputs that are not ready, or that the step has no room for."""

    def expect(self, sequence: Sequence) -> None:
        """The sequence has joined the waiting queue, for the first time or again."""

    def limit_chunk(self, sequence: Sequence, start: int, end: int, must_advance: bool) -> int:
        """Where the chunk from `start` to `end` must end. It may be asked twice for one step.

        With `must_advance` that is past `start`, and the step waits for what is not ready.
        """
