"""Which graphs a step replays."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepgraph.config import CUDAGraphMode

_MOST_PADDING = 256
"""A step that would need so many tokens of padding runs without a graph."""


class StepKey(NamedTuple):
    """A whole step, or its forward or its sampler alone."""

    tokens: int  # 0 leaves the forward out
    rows: int
    decode: bool
    level: int | None  # how much of the sampler runs; None leaves it out
    graphed: bool
    decode_query_len: int = 1  # of a decode row, drafts included
    part: str = ""  # names a feature's own work on a step of this shape
    variant: int = 0  # of the model


class GraphPolicy:
    """A decode step is one graph. Any other is two, so that token and row counts pad separately."""

    def __init__(
        self,
        mode: CUDAGraphMode,
        sizes: Sequence[int],
        max_rows: Mapping[int, int],
        samples: Sequence[int] = (),
    ) -> None:
        """`max_rows` goes by width. Steps of the sizes in `samples` meet every kernel variant."""
        self.mode, self._max_rows, self._samples = mode, max_rows, samples
        self.sizes = [] if mode is CUDAGraphMode.NONE else sorted(sizes)

    def forward_key(self, tokens: int, rows: int, decode: bool, width: int = 1) -> StepKey:
        most = self._max_rows[width]
        if decode:
            padded = self._pad(rows)
            rows = min(padded or rows, most)
            return StepKey(rows * width, rows, True, None, padded is not None, width)
        if padded := self._pad(tokens) if self._captures_mixed else None:
            return StepKey(padded, min(padded, most), False, None, True)
        return StepKey(tokens, min(self._pad(rows) or rows, most), False, None, False)

    def keys_for(
        self, tokens: int, rows: int, decode: bool, width: int = 1, *, level: int, split: bool
    ) -> tuple[StepKey, ...]:
        forward = self.forward_key(tokens, rows, decode, width)
        if decode and not split:
            return (forward._replace(level=level),)
        padded = self._pad(rows)
        rows = min(padded or rows, self._max_rows[width])
        return forward, StepKey(0, rows, False, level, padded is not None, width)

    def forwards(self) -> list[StepKey]:
        """Every forward that has a graph, and samples of those that have none."""
        keys = self.all_keys([0], split=True) + self.ungraphed_samples([0])
        return [key for key in keys if key.level is None]

    def all_keys(self, levels: Sequence[int], split: bool) -> list[StepKey]:
        """Every graph that a step could ask for, largest first."""
        return [key for key in self._keys_at(self.sizes, levels, split) if key.graphed]

    def ungraphed_samples(self, levels: Sequence[int]) -> list[StepKey]:
        """Between them, they run every kernel that a step without a graph could."""
        edges = [size - _MOST_PADDING for size in self.sizes if size > _MOST_PADDING]
        sizes = [*self._samples, *edges]
        return [key for key in self._keys_at(sizes, levels, True) if not key.graphed]

    def is_piecewise(self, key: StepKey) -> bool:
        """Whether the splitting operations stay out of this key's graph."""
        if self.mode is CUDAGraphMode.FULL_AND_PIECEWISE:
            return not key.decode
        return self.mode is CUDAGraphMode.PIECEWISE

    @property
    def _captures_mixed(self) -> bool:
        return self.mode is not CUDAGraphMode.FULL_DECODE_ONLY

    def _keys_at(self, sizes: Sequence[int], levels: Sequence[int], split: bool) -> list[StepKey]:
        splits = (False, True) if split else (False,)
        shapes = [(size, 1, False, 1, False) for size in sizes]
        for width, most in self._max_rows.items():
            for rows in {min(size, most) for size in sizes}:
                shapes += [(rows * width, rows, True, width, apart) for apart in splits]
                shapes += [(rows, rows, False, 1, False)] * (width == 1)
        keys = dict.fromkeys(
            key
            for tokens, rows, decode, width, apart in sorted(shapes, reverse=True)
            for level in levels
            for key in self.keys_for(tokens, rows, decode, width, level=level, split=apart)
        )
        return list(keys)

    def _pad(self, count: int) -> int | None:
        index = bisect.bisect_left(self.sizes, count)
        near = index < len(self.sizes) and self.sizes[index] - count < _MOST_PADDING
        return self.sizes[index] if near else None


def default_capture_sizes(largest: int) -> list[int]:
    """Past 64 tokens, where padding starts to cost time, it is under a fifth of a step."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + (16 if sizes[-1] < 256 else 1 << sizes[-1].bit_length() - 3))
    return [size for size in sizes if size < largest] + [largest]


def sample_sizes(largest: int) -> list[int]:
    """Kernels change their tiles only at these sizes. Past 256 they do so at powers of two."""
    sizes = [1, 2, 3, 4, 8, *range(16, 257, 16), *(2**n for n in range(9, largest.bit_length()))]
    return [size for size in sizes if size < largest] + [largest]
