"""A second attention back end: PyTorch's FlexAttention, over keys gathered from the paged cache.

A group of rows is packed into one sequence of queries and one of keys, and a mask limits each query
to its own row. Lengths are read on the host, so it runs between the segments of a piecewise graph.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from stepgraph import torch_private
from stepgraph.kernels.batch import Batch, ScoreParams

_TILE = 128
_GATHERED_TOKENS = 8192
"""Rows run together until they have this many keys in all."""


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams) -> Tensor:
    output = query.new_zeros(query.shape)
    block_size = cache.shape[3]
    for group, num_queries, num_keys in _group_rows(batch.rows.tolist()):
        slots, first_tokens, query_lens, seq_lens = batch.rows[group].long().unbind(1)
        row_of_query = torch.repeat_interleave(query_lens, output_size=num_queries)
        # Packing skips the padding that ends a verify row with few drafts.
        skipped = first_tokens - (query_lens.cumsum(0) - query_lens)
        tokens = torch.arange(num_queries, device=query.device) + skipped[row_of_query]

        key_starts = seq_lens.cumsum(0) - seq_lens  # of each row, among the gathered keys
        row_of_key = torch.repeat_interleave(seq_lens, output_size=num_keys)
        positions = torch.arange(num_keys, device=query.device) - key_starts[row_of_key]
        if scoring.window:  # blocks before the window may have been freed
            window_starts = seq_lens - query_lens + 1 - scoring.window
            positions = positions.maximum(window_starts[row_of_key])
        blocks = batch.block_table[slots[row_of_key], positions // block_size]
        key, value = cache[blocks, :, :, positions % block_size].to(query.dtype).unbind(1)

        first_key = key_starts[row_of_query]
        last_key = first_key + batch.positions[tokens]
        if scoring.window:
            first_key = first_key.maximum(last_key + 1 - scoring.window)
        output[tokens] = _attend_ranges(query[tokens], key, value, first_key, last_key, scoring)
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


def _attend_ranges(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_key: Tensor,
    last_key: Tensor,
    scoring: ScoreParams,
) -> Tensor:
    """Query i sees keys `first_key[i]` to `last_key[i]`, both included."""
    num_queries = len(query)
    query, key, value = (_pad_to_tiles(x).transpose(0, 1)[None] for x in (query, key, value))
    num_keys = key.shape[2]
    # Padding queries get an empty range.
    first_key = _pad_to_tiles(first_key, num_keys)
    last_key = _pad_to_tiles(last_key, -1)

    def mask_mod(batch: Tensor, head: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        return (first_key[q_index] <= kv_index) & (kv_index <= last_key[q_index])

    def softcap(score: Tensor, *_: Tensor) -> Tensor:
        return scoring.cap * torch.tanh(score / scoring.cap)

    # For each tile of queries, list the tiles of keys that any of them sees.
    first_tile = first_key.view(-1, _TILE).amin(1) // _TILE
    last_tile = last_key.view(-1, _TILE).amax(1) // _TILE
    num_tiles = (last_tile + 1 - first_tile).clamp(min=0)
    all_tiles = torch.arange(num_keys // _TILE, device=query.device)
    tile_indices = (first_tile[:, None] + all_tiles) % len(all_tiles)
    block_mask = BlockMask.from_kv_blocks(
        num_tiles.int()[None, None],
        tile_indices.int()[None, None],
        BLOCK_SIZE=_TILE,
        mask_mod=mask_mod,
    )
    with torch_private.flex_compile_settings(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        attention: Any = _compiled_flex_attention() if query.is_cuda else flex_attention
        output = attention(
            query,
            key,
            value,
            score_mod=softcap if scoring.cap else None,
            block_mask=block_mask,
            scale=scoring.scale,
            enable_gqa=True,
        )
    return output[0].transpose(0, 1)[:num_queries]


def _pad_to_tiles(x: Tensor, value: int = 0) -> Tensor:
    """Pad dimension 0 to whole tiles: at least two, so that one compiled kernel fits every size."""
    missing = max(2 * _TILE - len(x), -len(x) % _TILE)
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, missing), value=value)


@functools.cache
def _compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
