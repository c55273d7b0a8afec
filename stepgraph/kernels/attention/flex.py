"""A second attention back end: PyTorch's FlexAttention, over keys gathered from their pages.

It reads lengths on the host, so it runs between the segments of a piecewise graph.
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
from stepgraph.kernels.batch import Batch, Scoring

_TILE = 128
_GATHERED_TOKENS = 8192
"""Rows run together until their contexts come to this."""


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    output = query.new_zeros(query.shape)
    for rows, queries, keys in _groups(batch.rows.tolist()):
        slots, starts, counts, contexts = batch.rows[rows].long().unbind(1)
        row = torch.repeat_interleave(counts, output_size=queries)
        gaps = starts - (counts.cumsum(0) - counts)  # rows with few drafts end in padding
        tokens = torch.arange(queries, device=query.device) + gaps[row]
        firsts = contexts.cumsum(0) - contexts  # of each row, among the gathered keys
        owner = torch.repeat_interleave(contexts, output_size=keys)
        position = torch.arange(keys, device=query.device) - firsts[owner]
        if scoring.window:  # earlier blocks may be gone
            position = position.maximum((contexts - counts + 1 - scoring.window)[owner])
        blocks = batch.block_table[slots[owner], position // cache.shape[3]]
        key, value = cache[blocks, :, :, position % cache.shape[3]].to(query.dtype).unbind(1)

        earliest = firsts[row]
        latest = earliest + batch.positions[tokens]
        if scoring.window:
            earliest = earliest.maximum(latest + 1 - scoring.window)
        output[tokens] = _attend_ranges(query[tokens], key, value, earliest, latest, scoring)
    return output


def _groups(rows: list[list[int]]) -> Iterator[tuple[slice, int, int]]:
    """Each group's rows, queries and keys. An empty step has one too, to compile on."""
    first_row = queries = keys = 0
    for row, (_, _, count, context) in enumerate(rows):
        if keys and keys + context > _GATHERED_TOKENS:
            yield slice(first_row, row), queries, keys
            first_row, queries, keys = row, 0, 0
        queries, keys = queries + count, keys + context
    yield slice(first_row, None), queries, keys


def _attend_ranges(
    query: Tensor, key: Tensor, value: Tensor, earliest: Tensor, latest: Tensor, scoring: Scoring
) -> Tensor:
    """Query i sees keys `earliest[i]` to `latest[i]`."""
    count = len(query)
    query, key, value = (_whole_tiles(x).transpose(0, 1)[None] for x in (query, key, value))
    earliest, latest = _whole_tiles(earliest, key.shape[2]), _whole_tiles(latest, -1)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (earliest[query] <= key) & (key <= latest[query])

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return scoring.cap * torch.tanh(score / scoring.cap)

    begin = earliest.view(-1, _TILE).amin(1) // _TILE
    used = (latest.view(-1, _TILE).amax(1) // _TILE + 1 - begin).clamp(min=0)
    tiles = torch.arange(key.shape[2] // _TILE, device=query.device)
    listed = (begin[:, None] + tiles) % len(tiles)
    mask = BlockMask.from_kv_blocks(
        used.int()[None, None], listed.int()[None, None], BLOCK_SIZE=_TILE, mask_mod=visible
    )
    with torch_private.independent_sizes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        attention: Any = _fused() if query.is_cuda else flex_attention
        output = attention(
            query, key, value, capped if scoring.cap else None, mask, scoring.scale, enable_gqa=True
        )
    return output[0].transpose(0, 1)[:count]


def _whole_tiles(x: Tensor, filling: int = 0) -> Tensor:
    """At least two, so that one compiled kernel serves every size."""
    missing = max(2 * _TILE - len(x), -len(x) % _TILE)
    return F.pad(x, (0, 0) * (x.ndim - 1) + (0, missing), value=filling)


@functools.cache
def _fused() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
