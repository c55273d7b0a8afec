"""Work that pauses wherever it waits for an exchange, so that other work can run meanwhile."""

from collections.abc import Callable, Generator, Sequence

from torch import Tensor

Staged = Generator[None, None, Tensor]
"""It yields after starting an exchange, and waits for that when it is resumed."""


def interleave(
    works: Sequence[Staged], after_turn: Callable[[], object] = lambda: None
) -> list[Tensor]:
    """Resume each of `works` in turn until all have ended, and return their results."""
    results: dict[int, Tensor] = {}
    while len(results) < len(works):
        for index, work in enumerate(works):
            try:
                next(work)
            except StopIteration as end:
                results.setdefault(index, end.value)
            after_turn()
    return [results[index] for index in range(len(works))]


def halves_of(num_tokens: int) -> tuple[slice, slice]:
    """The tokens of a split step's first and second half."""
    middle = (num_tokens + 1) // 2
    return slice(0, middle), slice(middle, num_tokens)
