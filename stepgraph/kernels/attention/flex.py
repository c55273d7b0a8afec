"""PyTorch's FlexAttention, over keys and values gathered from the paged cache.

A group of rows is packed into one sequence of queries and one of keys, and a mask limits each query
to its own row. Lengths are read on the host, so it runs between the segments of a piecewise graph.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from stepgraph import torch_private
from stepgraph.kernels.batch import ScoreParams

_TILE = 128
_GATHERED_TOKENS = 8192
"""Rows run together until they have this many keys in all."""


@dataclass(frozen=True)
class RowGroup:
    """The plan for rows that run as one call of FlexAttention.

    It holds no index for each key: over all groups, those could take hundreds of megabytes.
    """

    tokens: Tensor  # [num_queries] each query's index among the step's tokens
    slots: Tensor  # [num_rows]
    seq_lens: Tensor  # [num_rows]
    key_starts: Tensor  # [num_rows] the row's first key among the gathered ones
    window_starts: Tensor | None  # [num_rows] the first position that the row's queries see
    num_keys: int
    block_mask: BlockMask


class StepPlanner:
    """Owns the row groups of the latest step, which the first layer plans and the others reuse.

    A graph replay runs no Python that could say when a step begins, and a drafter changes the rows
    several times within one replay. So each layer reads the rows, and compares them with the last.
    """

    def __init__(self) -> None:
        self._rows: list[list[int]] = []
        self._groups_by_window: dict[int, list[RowGroup]] = {}

    def groups(self, rows: Tensor, window: int) -> list[RowGroup]:
        """The plan for `Batch.rows`, in a layer with this sliding window."""
        rows_on_host = rows.tolist()
        if rows_on_host != self._rows:
            self._groups_by_window.clear()
            self._rows = rows_on_host
        if window not in self._groups_by_window:
            self._groups_by_window[window] = [
                _plan_group(rows[group], num_queries, num_keys, window)
                for group, num_queries, num_keys in _group_rows(rows_on_host)
            ]
        return self._groups_by_window[window]


def attend(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    groups: list[RowGroup],
    scoring: ScoreParams,
    sinks: Tensor | None,
) -> Tensor:
    """One layer's attention. `query` and the result are [num_tokens, num_heads, head_dim]."""
    output = query.new_zeros(query.shape)
    for group in groups:
        key, value = _gather_kv(cache, block_table, group).to(query.dtype).unbind(1)
        queries = query[group.tokens]
        output[group.tokens] = _attend_masked(queries, key, value, group.block_mask, scoring, sinks)
    return output


def _group_rows(rows: list[list[int]]) -> Iterator[tuple[slice, int, int]]:
    """Each group's rows, query count and key count. An empty step has a group, to compile on."""
    first_row = num_queries = num_keys = 0
    for row, (_, _, query_len, seq_len) in enumerate(rows):
        if num_keys and num_keys + seq_len > _GATHERED_TOKENS:
            yield slice(first_row, row), num_queries, num_keys
            first_row = row
            num_queries = num_keys = 0
        num_queries += query_len
        num_keys += seq_len
    yield slice(first_row, None), num_queries, num_keys


def _plan_group(rows: Tensor, num_queries: int, num_keys: int, window: int) -> RowGroup:
    slots, first_tokens, query_lens, seq_lens = rows.long().unbind(1)
    row_of_query = torch.repeat_interleave(query_lens, output_size=num_queries)
    # Packing skips the padding that ends a verify row with few drafts.
    query_starts = query_lens.cumsum(0) - query_lens
    index_in_row = torch.arange(num_queries, device=rows.device) - query_starts[row_of_query]

    key_starts = seq_lens.cumsum(0) - seq_lens
    first_positions = seq_lens - query_lens
    first_key = key_starts[row_of_query]
    last_key = first_key + first_positions[row_of_query] + index_in_row
    if window:
        first_key = first_key.maximum(last_key + 1 - window)
    return RowGroup(
        tokens=first_tokens[row_of_query] + index_in_row,
        slots=slots,
        seq_lens=seq_lens,
        key_starts=key_starts,
        window_starts=first_positions + 1 - window if window else None,
        num_keys=num_keys,
        block_mask=_block_mask(first_key, last_key, _padded_len(num_keys)),
    )


def _block_mask(first_key: Tensor, last_key: Tensor, padded_keys: int) -> BlockMask:
    """Query i sees keys `first_key[i]` to `last_key[i]`, both included."""
    # Padding queries get an empty range.
    first_key = _pad_to_tiles(first_key, padded_keys)
    last_key = _pad_to_tiles(last_key, -1)

    def mask_mod(batch: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        return (first_key[q_index] <= kv_index) & (kv_index <= last_key[q_index])

    # For each tile of queries, list the tiles of keys that any of them sees.
    first_tile = first_key.view(-1, _TILE).amin(1) // _TILE
    last_tile = last_key.view(-1, _TILE).amax(1) // _TILE
    num_tiles = (last_tile + 1 - first_tile).clamp(min=0)
    all_tiles = torch.arange(padded_keys // _TILE, device=first_key.device)
    tile_indices = (first_tile[:, None] + all_tiles) % len(all_tiles)
    return BlockMask.from_kv_blocks(
        num_tiles.int()[None, None],
        tile_indices.int()[None, None],
        BLOCK_SIZE=_TILE,
        mask_mod=mask_mod,
    )


def _gather_kv(cache: Tensor, block_table: Tensor, group: RowGroup) -> Tensor:
    """The group's keys and values, [num_keys, 2, num_kv_heads, head_dim]."""
    block_size = cache.shape[3]
    row_of_key = torch.repeat_interleave(group.seq_lens, output_size=group.num_keys)
    positions = torch.arange(group.num_keys, device=cache.device) - group.key_starts[row_of_key]
    if group.window_starts is not None:  # blocks before the window may have been freed
        positions = positions.maximum(group.window_starts[row_of_key])
    blocks = block_table[group.slots[row_of_key], positions // block_size]
    return cache[blocks, :, :, positions % block_size]


def _attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_mask: BlockMask,
    scoring: ScoreParams,
    sinks: Tensor | None,
) -> Tensor:
    num_queries = len(query)
    query, key, value = (_pad_to_tiles(x).transpose(0, 1)[None] for x in (query, key, value))

    def softcap(score: Tensor, *_: Tensor) -> Tensor:
        return scoring.cap * torch.tanh(score / scoring.cap)

    with torch_private.flex_compile_settings(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        attention: Any = _compiled_flex_attention() if query.is_cuda else flex_attention
        output, aux = attention(
            query,
            key,
            value,
            score_mod=softcap if scoring.cap else None,
            block_mask=block_mask,
            scale=scoring.scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=sinks is not None),
        )
    if sinks is not None:  # the keys' total probability is exp(LSE) / (exp(LSE) + exp(sink))
        key_probability = (aux.lse - sinks.float()[:, None]).sigmoid()
        output = (output * key_probability[..., None]).to(output.dtype)
    return output[0].transpose(0, 1)[:num_queries]


def _padded_len(length: int) -> int:
    """Whole tiles: at least two, so that one compiled kernel fits every size."""
    return max(2 * _TILE, length + -length % _TILE)


def _pad_to_tiles(x: Tensor, value: int = 0) -> Tensor:
    """Pad dimension 0."""
    missing = _padded_len(len(x)) - len(x)
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, missing), value=value)


@functools.cache
def _compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
