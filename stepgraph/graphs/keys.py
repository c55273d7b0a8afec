"""Which CUDA graphs a step replays, and how far it is padded to fit them."""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stepgraph.config import CUDAGraphMode

_PADDING_LIMIT = 256
"""A step that would need this many tokens of padding, or more, runs without a graph."""
_LAST_TOKENS_ROWS = 256
"""The most rows of a `last_tokens_only` step. It pads to them, so a token count has one graph."""
_MIN_LONG_STEP_TOKENS = 1024
"""With fewer, leaving tokens out of the last layer saves too little."""


class StepKey(NamedTuple):
    """The padded shape of a whole step, or of its forward or sampler alone. It names one graph."""

    num_tokens: int  # 0 leaves the forward out
    num_rows: int  # batch rows, one per sequence
    decode: bool  # whether the forward takes only decode rows. A mixed one takes any
    sampler_level: int | None  # how much of the sampler runs; None leaves it out
    graphed: bool  # False if this shape runs without a graph
    decode_query_len: int = 1  # of a decode row, draft tokens included
    part: str = ""  # names a feature's own graph for a step of this shape, such as a drafter's
    variant: int = 0  # which variant of the model runs, such as the LoRA variant
    shares_prefixes: bool = False  # whether attention follows the step's plan of shared prefixes
    last_tokens_only: bool = False  # whether the last layer computes only each row's last token
    split: bool = False  # whether the forward runs in two halves, for dual-batch overlap


class SplitThresholds(NamedTuple):
    """The fewest tokens, padding included, at which a step runs in two halves."""

    decode: int
    mixed: int


class _StepShape(NamedTuple):
    """An unpadded step, and whether its sampler runs apart from its forward."""

    num_tokens: int
    num_rows: int
    decode: bool
    decode_query_len: int = 1
    separate_sampler: bool = False
    shares_prefixes: bool = False
    needs_all_hidden_states: bool = True


class GraphPolicy:
    """Owns the capture sizes, and maps a step's shape to the keys of the graphs that run it.

    A decode step is one graph. Any other step is two, the forward and the sampler, so that token
    and row counts are padded separately.

    Shared prefixes take two more kernels in each layer, so a decode step's usual graph leaves them
    out. A mixed step has those kernels anyway, and its graphs also serve decode steps that share.
    """

    def __init__(
        self,
        mode: CUDAGraphMode,
        sizes: Sequence[int],
        max_rows: Mapping[int, int],
        warmup_sizes: Sequence[int] = (),
        shares_prefixes: bool = False,
        allows_last_tokens: bool = False,
        split_thresholds: SplitThresholds | None = None,
    ) -> None:
        """`max_rows` maps each decode query length to the most rows that a step can have.

        Between them, steps of `warmup_sizes` tokens use every variant of every kernel.
        """
        self.mode = mode
        self.asked_sizes = sorted(sizes)
        self.sizes = [] if mode is CUDAGraphMode.NONE else self.asked_sizes
        self.shares_prefixes = shares_prefixes
        """Whether any step may share prefixes."""
        self._allows_last_tokens = allows_last_tokens
        self.split_thresholds = split_thresholds
        self._max_rows = max_rows
        self._warmup_sizes = warmup_sizes

    def forward_key(
        self,
        num_tokens: int,
        num_rows: int,
        decode: bool,
        decode_query_len: int = 1,
        shares_prefixes: bool = False,
    ) -> StepKey:
        """The key of a step's forward alone."""
        max_rows = self._max_rows[decode_query_len]
        # Such a decode step reuses a mixed step's graph. In other modes that one is slower.
        if shares_prefixes and decode_query_len == 1 and self.mode is CUDAGraphMode.FULL:
            decode = False
        if decode:
            padded_rows = self._pad(num_rows)
            num_rows = min(padded_rows or num_rows, max_rows)
            return StepKey(
                num_tokens=num_rows * decode_query_len,
                num_rows=num_rows,
                decode=True,
                sampler_level=None,
                graphed=padded_rows is not None,
                decode_query_len=decode_query_len,
                shares_prefixes=shares_prefixes,
                split=self._splits(num_rows * decode_query_len, decode=True),
            )

        has_mixed_graphs = self.mode is not CUDAGraphMode.FULL_DECODE_ONLY
        padded_tokens = self._pad(num_tokens) if has_mixed_graphs else None
        return StepKey(
            num_tokens=padded_tokens or num_tokens,
            num_rows=min(padded_tokens or self._pad(num_rows) or num_rows, max_rows),
            decode=False,
            sampler_level=None,
            graphed=padded_tokens is not None,
            shares_prefixes=self.shares_prefixes,
            split=self._splits(padded_tokens or num_tokens, decode=False),
        )

    def keys_for(
        self,
        num_tokens: int,
        num_rows: int,
        decode: bool,
        decode_query_len: int = 1,
        *,
        level: int,
        separate_sampler: bool,
        shares_prefixes: bool = False,
        needs_all_hidden_states: bool = True,
    ) -> tuple[StepKey, ...]:
        """The keys of a step, in the order they run.

        With `separate_sampler` even a decode step is two graphs, for host work in between.
        """
        forward = self.forward_key(num_tokens, num_rows, decode, decode_query_len, shares_prefixes)
        # One forward for all sampler levels keeps the graphs for shared prefixes few.
        if decode and not separate_sampler and not shares_prefixes:
            return (forward._replace(sampler_level=level),)
        padded_rows = self._pad(num_rows)
        sampler = StepKey(
            num_tokens=0,
            num_rows=min(padded_rows or num_rows, self._max_rows[decode_query_len]),
            decode=False,
            sampler_level=level,
            graphed=padded_rows is not None,
            decode_query_len=decode_query_len,
        )
        if self._allows_last_tokens and not (decode or needs_all_hidden_states):
            forward = self._last_tokens_if_long(forward, sampler.num_rows)
        return forward, sampler

    def forward_keys(self) -> list[StepKey]:
        """The key of every forward that has a graph, and warm-up keys for those that have none."""
        keys = self.all_keys([0], separate_sampler=True) + self.ungraphed_warmup_keys([0])
        return [key for key in keys if key.sampler_level is None]

    def all_keys(self, levels: Sequence[int], separate_sampler: bool) -> list[StepKey]:
        """Every graph that a step could ask for, largest first."""
        keys = self._keys_at(self.sizes, levels, separate_sampler, with_last_tokens=True)
        return [key for key in keys if key.graphed]

    def ungraphed_warmup_keys(self, levels: Sequence[int]) -> list[StepKey]:
        """Keys that, between them, run every kernel that a step without a graph could."""
        # The largest step below each capture size that is too small to be padded up to it.
        unpadded = [size - _PADDING_LIMIT for size in self.sizes if size > _PADDING_LIMIT]
        sizes = [*self._warmup_sizes, *unpadded]
        # `last_tokens_only` brings no kernel that a decode step lacks.
        keys = self._keys_at(sizes, levels, separate_sampler=True, with_last_tokens=False)
        return [key for key in keys if not key.graphed]

    def is_piecewise(self, key: StepKey) -> bool:
        """Whether the splitting operations stay out of this key's graph."""
        if self.mode is CUDAGraphMode.FULL_AND_PIECEWISE:
            return not key.decode
        return self.mode is CUDAGraphMode.PIECEWISE

    def _splits(self, padded_tokens: int, decode: bool) -> bool:
        """Replicas pad to the largest one's step, so they all answer alike."""
        thresholds = self.split_thresholds
        if thresholds is None:
            return False
        return padded_tokens >= max(2, thresholds.decode if decode else thresholds.mixed)

    def _last_tokens_if_long(self, forward: StepKey, num_sampler_rows: int) -> StepKey:
        """The forward must prepare every row that the sampler reads."""
        if forward.num_tokens < _MIN_LONG_STEP_TOKENS or num_sampler_rows > _LAST_TOKENS_ROWS:
            return forward
        num_rows = min(forward.num_rows, _LAST_TOKENS_ROWS)
        return forward._replace(num_rows=num_rows, last_tokens_only=True)

    def _keys_at(
        self,
        sizes: Sequence[int],
        levels: Sequence[int],
        separate_sampler: bool,
        with_last_tokens: bool,
    ) -> list[StepKey]:
        """The distinct keys of steps with each of `sizes` tokens or rows, largest first."""
        shapes = [_StepShape(size, num_rows=1, decode=False) for size in sizes]
        if with_last_tokens:
            shapes += [shape._replace(needs_all_hidden_states=False) for shape in shapes]
        for query_len, max_rows in self._max_rows.items():
            for num_rows in {min(size, max_rows) for size in sizes}:
                decode_shape = _StepShape(
                    num_rows * query_len, num_rows, decode=True, decode_query_len=query_len
                )
                shapes.append(decode_shape)
                if separate_sampler:
                    shapes.append(decode_shape._replace(separate_sampler=True))
                if self.shares_prefixes and num_rows > 1:
                    shapes.append(decode_shape._replace(shares_prefixes=True))
                if query_len == 1:
                    shapes.append(_StepShape(num_rows, num_rows, decode=False))

        keys: list[StepKey] = []
        for shape in sorted(shapes, reverse=True):
            for level in levels:
                keys += self.keys_for(
                    shape.num_tokens,
                    shape.num_rows,
                    shape.decode,
                    shape.decode_query_len,
                    level=level,
                    separate_sampler=shape.separate_sampler,
                    shares_prefixes=shape.shares_prefixes,
                    needs_all_hidden_states=shape.needs_all_hidden_states,
                )
        return list(dict.fromkeys(keys))

    def _pad(self, count: int) -> int | None:
        """The smallest capture size that holds `count`, or None if there is none near enough."""
        index = bisect.bisect_left(self.sizes, count)
        if index < len(self.sizes) and self.sizes[index] - count < _PADDING_LIMIT:
            return self.sizes[index]
        return None


def default_capture_sizes(largest: int) -> list[int]:
    """Sizes spaced so that padding is under a fifth of any step of more than 64 tokens.

    In smaller steps, padding costs no time.
    """
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64]
    while sizes[-1] < largest:
        last = sizes[-1]
        # From 256 on, there are four sizes for each power of two.
        spacing = 16 if last < 256 else 1 << (last.bit_length() - 3)
        sizes.append(last + spacing)
    return [size for size in sizes if size < largest] + [largest]


def kernel_warmup_sizes(largest: int) -> list[int]:
    """The token counts at which a kernel may change its tile sizes, which warm-up must run."""
    powers_of_two = [2**n for n in range(9, largest.bit_length())]
    sizes = [1, 2, 3, 4, 8, *range(16, 257, 16), *powers_of_two]
    return [size for size in sizes if size < largest] + [largest]
