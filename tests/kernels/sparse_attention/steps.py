"""Steps over random caches and windows, for a kernel and its reference to run on copies of."""

from typing import NamedTuple

import torch

from stepgraph.kernels.attention.cache_spec import SparseAttentionSpec
from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.recurrent import work as layout
from stepgraph.kernels.recurrent.calls import StateWork
from stepgraph.kernels.recurrent.state_spec import WindowSpec
from stepgraph.kernels.sparse_attention.calls import PagedEntries, Tokens, Window
from tests.engines import DEVICE
from tests.kernels.steps import integers, normal, references


class Row(NamedTuple):
    position: int
    query_len: int = 1
    is_prefill: bool = False
    is_prefix_hit: bool = False
    snapshots: tuple = ()  # positions


class Step:
    """Rows get their slots in reverse, and the step ends with padding."""

    def __init__(self, rows, query_len=None, block_size=16):
        """`query_len` is that of a decode step. None makes a mixed step."""
        self.query_len = query_len or 1
        self.block_size = block_size
        self.num_entries = 2 * len(rows) + sum(len(row.snapshots) for row in rows)
        spare_entries = iter(range(len(rows), self.num_entries))
        positions, slots, step_rows, orders = [], [], [], []
        for index, row in enumerate(rows):
            slot = len(rows) - 1 - index
            end = row.position + row.query_len
            step_rows.append([slot, len(slots), row.query_len, end])
            padding = (query_len or row.query_len) - row.query_len
            positions += [*range(row.position, end), *[0] * padding]
            slots += [slot] * row.query_len + [-1] * padding
            source = next(spare_entries) if row.is_prefix_hit else slot
            unused = layout.MAX_SNAPSHOTS - len(row.snapshots)
            targets = [next(spare_entries) for _ in row.snapshots] + [layout.NO_ENTRY] * unused
            own = [slot, source if row.position else layout.NO_ENTRY, end * row.is_prefill]
            orders.insert(0, [*own, *row.snapshots, *[0] * unused, *targets])
        padding = query_len or 3
        self.tokens = Tokens(integers(positions + [0] * padding), integers(slots + [-1] * padding))
        self.num_tokens = len(self.tokens.slots)
        self.is_token = self.tokens.slots >= 0
        self.rows = integers([*step_rows, [0] * 4])

        num_chunks = 0 if query_len else layout.max_chunks(self.num_tokens, len(self.rows))
        self.work = StateWork(
            integers([[7] * layout.STATE_ROW_FIELDS] * (1 + len(self.rows))),
            integers([[7] * layout.STATE_CHUNK_FIELDS] * (1 + num_chunks)),
        )
        checkpoints = integers([0] * len(rows))
        references().prepare_states(self.rows, integers(orders), checkpoints, 16, self.work)
        max_blocks = cdiv(max(positions) + 1, block_size)
        order = torch.randperm(len(rows) * max_blocks, generator=torch.Generator().manual_seed(0))
        self.block_table = order.view(len(rows), max_blocks).int().to(DEVICE)

    def inputs(self, *shape, dtype, seed=0):
        """Strided, as a part of a merged projection is, and NaN for padding."""
        x = normal(self.num_tokens, 16 + torch.Size(shape).numel(), dtype=dtype, seed=seed)
        x[~self.is_token] = torch.nan
        return x[:, 16:].unflatten(1, shape)

    def entries(self, entry_dim, ratio, dtype):
        shape = SparseAttentionSpec(entry_dim, ratio).block_shape(self.block_size)
        cache = normal(self.block_table.numel(), *shape, seed=11).to(dtype)
        return PagedEntries(cache, self.block_table, self.block_size, ratio)

    def window(self, num_channels, size, dtype):
        ((shape, _),) = WindowSpec(num_channels, size).tensors(16, self.query_len)
        return Window(size, normal(self.num_entries, *shape, dtype=dtype, seed=12), *self.work)


def steps(context, block_size=16):
    """By name. Rows are at a sequence's start, or at about `context`, a multiple of 64."""
    decodes = [Row(context + 47), Row(context + 20), Row(2)]
    mixed = [
        *decodes[:2],
        Row(0, 5, is_prefill=True),
        Row(context, 7, is_prefill=True, is_prefix_hit=True),
        Row(context - 3, 30, is_prefill=True, snapshots=(context,)),
    ]
    verify = [Row(context + 1, 3, snapshots=(context,)), Row(context + 46, 2), Row(1, 3)]
    return {
        "decode": lambda: Step(decodes, 1, block_size),
        "verify": lambda: Step(verify, 3, block_size),
        "mixed": lambda: Step(mixed, None, block_size),
    }


def rope_table(rope_dim, length):
    angles = normal(length, rope_dim // 2, seed=13) * 3
    return torch.cat([angles.cos(), angles.sin()], 1)
