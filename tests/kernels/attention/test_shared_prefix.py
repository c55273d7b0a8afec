"""Attention that follows a plan of shared prefixes equals attention that has none."""

import dataclasses
import types

import numpy as np
import pytest
import torch

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.attention.paged_reference import RopeParams
from stepgraph.kernels.batch import ScoreParams
from stepgraph.kernels.step.speculation_reference import QueryRange
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.prefix_buffers import PrefixBuffers
from stepgraph.runtime.scheduler import shared_prefixes
from stepgraph.runtime.scheduler.shared_prefixes import AttentionShape, SharedPrefixPlanner
from tests.engines import DEVICE
from tests.kernels.steps import DTYPES, TOLERANCE, kernels, normal, prepared_step, references
from tests.marks import slow

# For each decode row: its cached tokens, and (an earlier row, the blocks that they share).
# There are two trees, one of them of three levels, and a row that shares nothing.
TREE = [
    (440, None),
    (200, None),
    (433, (0, 26)),
    (300, (0, 17)),
    (170, None),
    (160, (4, 9)),
    (500, (3, 18)),
    (290, (0, 17)),
]
PREFILL_ROWS = [(70, 66, 0), (16, 1, 5)]


@pytest.fixture(autouse=True)
def share_whatever_it_saves(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_PREFIX_TOKENS", 1)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1)
    monkeypatch.setattr(shared_prefixes, "TILE_COST", 0)


def sharing_step(platform, kind, group_size=2, tree=TREE, is_planned=True, **cache_shape):
    query_len = 3 if kind == "verify" else 1
    rows = [(cached, 1 + index % query_len, 0) for index, (cached, _) in enumerate(tree)]
    rows += PREFILL_ROWS if kind == "mixed" else []
    step = prepared_step(references(), rows, query_len=query_len, **cache_shape)
    batch = step.batch
    slots = batch.rows[: len(tree), 0].tolist()
    table = batch.block_table
    for slot, (_, parent) in zip(slots, tree, strict=True):
        if parent:
            table[slot, : parent[1]] = table[slots[parent[0]], : parent[1]]
    if not is_planned:
        return step

    limits = Limits(2**15, len(table), 2**15, block_size=16, vocab_size=500)
    planner = SharedPrefixPlanner(limits, AttentionShape(0, 2, 128 // group_size, token_bytes=1))
    for slot, (cached, _) in zip(slots, tree, strict=True):
        blocks = [table[slot].tolist()]
        planner.add(types.SimpleNamespace(slot=slot, blocks=blocks, prefill_length=cached))
    plan = planner.plan(np.array(slots), query_len)
    assert plan.saved_tokens > 0
    buffers = PrefixBuffers(limits, torch.device(DEVICE))
    buffers.send(plan)
    step.batch = dataclasses.replace(
        batch,
        decode_work=torch.zeros_like(batch.decode_work),
        prefix_work=buffers.prefix_work(len(batch.rows), True),
        prefix_rows=buffers.prefix_rows(len(batch.rows)),
    )
    if query_len > 1:
        inputs = (QueryRange(), step.tokens, step.batch, step.draws)
        platform.prepare_spans(step.schedule, step.state, *inputs)
    else:
        inputs = (step.tokens, step.batch, step.draws, step.last)
        platform.prepare_inputs(step.schedule, step.state, *inputs)
    return step


def attend(platform, batch, num_heads, dtype, scoring):
    (cache,) = batch.caches
    _, _, num_kv_heads, _, head_dim = cache.shape
    heads = normal(len(batch.positions), num_heads + 2 * num_kv_heads, head_dim, dtype=dtype)
    query, key, value = heads.split([num_heads, num_kv_heads, num_kv_heads], 1)
    if platform.store_and_attend:
        no_rope = RopeParams(None, None, None, 0.0)
        output = platform.store_and_attend(query, key, value, no_rope, cache, batch, scoring)
    else:
        platform.write_cache(key, value, cache, batch)
        output = platform.attend(query, cache, batch, scoring)
    return output[batch.owners >= 0].float()


@pytest.mark.parametrize("kind", ["decode", "mixed", "verify"])
def test_kv_splits_start_after_the_shared_prefix(kind):
    step = sharing_step(kernels(), kind)
    assert step.values() == sharing_step(references(), kind).values()
    assert step.batch.prefix_rows[:8, 0].tolist() == [416, 0, 416, 288, 144, 144, 288, 272]


@pytest.mark.parametrize("platform", [kernels, references])
@pytest.mark.parametrize(
    ("kind", "num_heads", "planned_group_size", "scoring"),
    [
        ("decode", 4, 2, ScoreParams(0.25)),
        ("mixed", 6, 3, ScoreParams(0.25, cap=2.0)),
        ("mixed", 4, 2, ScoreParams(0.25, window=200)),
        ("verify", 4, 2, ScoreParams(0.25)),
        ("verify", 4, 2, ScoreParams(0.25, window=200)),
        slow("verify", 24, 12, ScoreParams(0.25)),  # a group takes several items
    ],
)
def test_sharing_changes_nothing(platform, kind, num_heads, planned_group_size, scoring):
    dtype = DTYPES[-1] if DEVICE == "cuda" else torch.float32
    plain = sharing_step(references(), kind, is_planned=False, dtype=dtype).batch
    expected = attend(references(), plain, num_heads, dtype, scoring)
    shared = sharing_step(platform(), kind, planned_group_size, dtype=dtype).batch
    actual = attend(platform(), shared, num_heads, dtype, scoring)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("kind", "num_heads", "head_dim"), [("mixed", 8, 128), ("verify", 6, 64), ("decode", 2, 256)]
)
def test_many_rows_at_a_real_shape(kind, num_heads, head_dim, cache_dtype):
    tree = [(1500, None)] + [(1100 + 7 * row, (0, 40 if row % 2 else 68)) for row in range(50)]
    shape = {"tree": tree, "num_kv_heads": 2, "head_dim": head_dim, "dtype": cache_dtype}
    scoring = ScoreParams(head_dim**-0.5)
    plain = sharing_step(references(), kind, is_planned=False, **shape).batch
    expected = attend(references(), plain, num_heads, torch.bfloat16, scoring)
    shared = sharing_step(kernels(), kind, num_heads // 2, **shape).batch
    actual = attend(kernels(), shared, num_heads, torch.bfloat16, scoring)
    assert ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.02


@pytest.mark.parametrize("platform", [kernels, references])
@pytest.mark.parametrize("kind", ["mixed", "verify"])
@pytest.mark.parametrize(
    "sizes", [(4, 16, 16, 32), pytest.param((16, 128, 64, 512), marks=pytest.mark.gpu)], ids=str
)
def test_sharing_changes_nothing_in_mla(platform, kind, sizes):
    num_heads, nope_dim, rope_dim, latent_dim = sizes
    dtype = DTYPES[-1] if DEVICE == "cuda" else torch.float32
    shape = {"num_kv_heads": 1, "head_dim": latent_dim + rope_dim, "kv_parts": 1, "dtype": dtype}

    def attend_latents(platform, batch):
        num_tokens = len(batch.positions)
        expansion = (
            normal(num_heads * 2 * nope_dim, latent_dim, seed=3, dtype=dtype) / latent_dim**0.5
        )
        angles = normal(600, rope_dim // 2)
        table = torch.cat([angles.cos(), angles.sin()], 1)
        latent = MLAParams(1 + normal(latent_dim, dtype=dtype) / 9, 1e-6, table, False, expansion)
        query = normal(num_tokens, num_heads, nope_dim + rope_dim, seed=1, dtype=dtype)
        compressed = normal(num_tokens, latent_dim + rope_dim, seed=2, dtype=dtype)
        output = platform.attend_latents(query, compressed, latent, *batch.caches, batch, 0.1)
        return output[batch.owners >= 0].float()

    plain = sharing_step(references(), kind, is_planned=False, **shape).batch
    expected = attend_latents(references(), plain)
    actual = attend_latents(platform(), sharing_step(platform(), kind, num_heads, **shape).batch)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0)
