"""What the scheduler asks of a feature whose inputs are prepared ahead of the steps."""

from typing import Protocol

from stepgraph.runtime.request import Sequence


class PrefillGate(Protocol):
    """Ends a prefill chunk before inputs that are not ready, or that the step has no room for."""

    def expect(self, sequence: Sequence) -> None:
        """The sequence has joined the waiting queue, for the first time or again."""

    def limit_chunk(self, sequence: Sequence, start: int, end: int, required_end: int) -> int:
        """Where the chunk from `start` to `end` must end. It may be asked twice for one step.

        It waits for the inputs before `required_end`. A chunk ends sooner than that only at an
        input that has failed, and the core then ends its request.
        """
