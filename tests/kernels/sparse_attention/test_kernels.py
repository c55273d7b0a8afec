"""Each sparse attention kernel against its reference. The families' tests check the references."""

from types import SimpleNamespace

import pytest
import torch

from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.sparse_attention import indexer
from stepgraph.kernels.sparse_attention.calls import (
    NO_ENTRIES,
    Compression,
    SparseAttentionParams,
    Window,
)
from tests.kernels.sparse_attention.steps import Row, Step, rope_table, steps
from tests.kernels.steps import (
    W8A8,
    integers,
    kernels,
    normal,
    random_weight,
    references,
    w8a8_projection,
)

pytestmark = pytest.mark.slow
BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
KINDS = ["decode", "verify", "mixed"]


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def assert_near(got, wanted, dtype):
    tolerance = {FP32: 1e-4, torch.half: 4e-3, BF16: 2e-2, FP8: 6e-2}[dtype]
    got, wanted = got.float().flatten(1), wanted.float().flatten(1)
    assert ((got - wanted).norm(dim=1) <= tolerance * wanted.norm(dim=1)).all()


def assert_same_rings(got, wanted, step):
    """An index that no position has reached yet is unspecified, so short rows are left out."""
    short = [slot for slot, _, length, end in step.rows.tolist() if length and end < got.shape[1]]
    entries = [entry for entry in range(len(got)) if entry not in short]
    assert_near(got[entries].flatten(0, 1), wanted[entries].flatten(0, 1), got.dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("entry_dim", "ratio", "overlap", "block_size", "dtype", "cache_dtype"),
    [
        (24, 4, True, 16, FP32, FP32),
        (24, 24, False, 16, FP32, FP32),
        (16, 3, True, 8, torch.half, FP8),
        on_gpu(512, 4, True, 16, BF16, BF16),
        on_gpu(128, 4, True, 256, BF16, FP8),
        on_gpu(512, 128, False, 16, BF16, BF16),
    ],
)
def test_compress(kind, entry_dim, ratio, overlap, block_size, dtype, cache_dtype):
    step = steps(192, block_size)[kind]()
    if ratio == 128:
        rows = [Row(255), Row(127)] + [Row(100, 300, is_prefill=True)] * (kind == "mixed")
        step = Step(rows, {"decode": 1, "verify": 3, "mixed": None}[kind])
    num_values = (1 + overlap) * entry_dim
    x = step.inputs(2 * num_values, dtype=dtype)
    weights = Compression(
        normal(ratio, num_values), normal(entry_dim, dtype=dtype), 1e-6, rope_table(8, 512)
    )
    results = []
    for platform in (kernels(), references()):
        window = step.window(2 * num_values, (1 + overlap) * ratio, dtype)
        entries = step.entries(entry_dim, ratio, cache_dtype)
        platform.compress(x, weights, window, entries, step.tokens)
        results.append((entries.cache.flatten(0, 3), window.ring))
    (cache, ring), (wanted_cache, wanted_ring) = results
    untouched = step.entries(entry_dim, ratio, cache_dtype).cache.flatten(0, 3)
    assert not torch.equal(wanted_cache.float(), untouched.float())
    assert_near(cache, wanted_cache, cache_dtype)
    assert_same_rings(ring, wanted_ring, step)


def test_a_long_prefill_writes_several_snapshots():
    rows = [Row(60, 200, is_prefill=True, snapshots=(256, 64, 128))]
    step = Step(rows)
    weights = Compression(normal(40, 16), normal(16), 1e-6, rope_table(8, 512))
    x = step.inputs(32, dtype=FP32)
    window = step.window(32, 40, FP32)
    kernels().compress(x, weights, window, step.entries(16, 40, FP32), step.tokens)
    for entry, end in enumerate((260, 256, 64, 128)):
        positions = torch.arange(max(60, end - 39), end)
        assert torch.equal(window.ring[entry, positions % 40], x[positions - 60])


def selections(step, query, head_weights, keys, top_k, table=None):
    """The kernels' and the reference's, with -1 for whatever is unspecified."""
    counts = (step.tokens.positions[:, None] + 1) // keys.ratio * step.is_token[:, None]
    is_used = torch.arange(top_k, device=counts.device) < counts
    for platform in (kernels(), references()):
        selected = platform.select_entries(query, head_weights, table, keys, step.tokens, top_k)
        yield torch.where(is_used, selected, -1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("context", "sizes", "ratio", "top_k", "cache_dtype"),
    [
        (192, (3, 24), 1, 3, FP32),
        (192, (20, 16), 4, 5, FP8),
        on_gpu(3200, (64, 128), 4, 512, BF16),
        on_gpu(64000, (64, 128), 4, 1024, FP8),
        on_gpu(40000, (64, 128), 1, 2048, BF16),
    ],
)
def test_select_entries(kind, context, sizes, ratio, top_k, cache_dtype):
    """Small integers make every score exact, and many of them ties."""
    step = steps(context)[kind]()
    dtype = {FP8: BF16 if context > 192 else torch.half}.get(cache_dtype, cache_dtype)
    keys = step.entries(sizes[1], ratio, FP32)
    keys = keys._replace(cache=keys.cache.round().to(cache_dtype))
    query = step.inputs(*sizes, dtype=dtype).round()
    head_weights = step.inputs(sizes[0], dtype=dtype, seed=1).round()
    table = rope_table(8, context + 64).round() if ratio > 1 else None
    assert torch.equal(*selections(step, query, head_weights, keys, top_k, table))


def test_equal_scores_select_the_first_entries_and_nan_selects_distinct_ones():
    step = Step([Row(200), Row(150)], query_len=1)
    keys = step.entries(16, 1, FP32)
    query = step.inputs(4, 16, dtype=FP32)
    head_weights = torch.zeros_like(query[:, :, 0]).contiguous()
    head_weights[1] = torch.nan
    got, _ = selections(step, query, head_weights, keys, top_k=4)
    first = int(step.block_table[1, 0]) * 16
    assert got[0].tolist() == [*range(first, first + 4)]
    assert len(set(got[1].tolist())) == 4
    assert set((got[1] // 16).tolist()) <= set(step.block_table[0].tolist())


def test_a_step_is_scored_in_passes_if_its_scratch_memory_is_too_small(monkeypatch):
    monkeypatch.setattr(indexer, "_SCRATCH_BYTES", 1)
    step = Step([Row(70), Row(40, 9, is_prefill=True)])
    query = step.inputs(16, 16, dtype=FP32)
    head_weights = step.inputs(16, dtype=FP32, seed=1)
    assert torch.equal(*selections(step, query, head_weights, step.entries(16, 1, FP32), 5))


def random_selection(step, keys, top_k):
    query = step.inputs(16, keys.cache.shape[4], dtype=FP32, seed=5)
    head_weights = step.inputs(16, dtype=FP32, seed=6)
    return references().select_entries(query, head_weights, None, keys, step.tokens, top_k)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layer", ["window", "paged window", "selected", "all"])
@pytest.mark.parametrize(
    ("context", "sizes", "dtype", "cache_dtype"),
    [
        (128, (3, 24, 8, 20, 18), FP32, FP32),
        (320, (3, 16, 8, 70, 66), torch.half, FP8),
        on_gpu(4096, (64, 512, 64, 128, 512), BF16, BF16),
        on_gpu(4096, (8, 512, 64, 128, 512), BF16, FP8),
    ],
)
def test_attend_sparse(kind, layer, context, sizes, dtype, cache_dtype):
    num_heads, head_dim, rope_dim, window_size, top_k = sizes
    step = steps(context)[kind]()
    query = step.inputs(num_heads, head_dim, dtype=dtype) * 3
    kv = step.inputs(head_dim, dtype=dtype, seed=1)
    table = rope_table(rope_dim, context + 64)
    sinks, norm_weight = normal(num_heads) * 3 + 2, normal(head_dim, dtype=dtype)
    params = SparseAttentionParams(sinks, norm_weight, 1e-6, table, head_dim**-0.5)
    ratio = {"selected": 4, "all": 6}.get(layer, 1)
    selected = None
    if layer == "selected":
        selected = random_selection(step, step.entries(16, ratio, FP32), top_k)
    results = []
    for platform in (kernels(), references()):
        window = step.window(head_dim, window_size, dtype)
        if layer == "paged window":
            window = Window(window_size, None, None, None)
        entries = NO_ENTRIES if layer == "window" else step.entries(head_dim, ratio, cache_dtype)
        output = platform.attend_sparse(query, kv, params, window, entries, selected, step.tokens)
        results.append((output[step.is_token], window.ring))
    (output, ring), (wanted, wanted_ring) = results
    assert_near(output, wanted, cache_dtype if ring is None else dtype)
    if ring is not None:
        assert_same_rings(ring, wanted_ring, step)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("context", "sizes", "dtype", "cache_dtype"),
    [
        (64, (18, 24, 8, 16, 40), FP32, FP32),
        on_gpu(4096, (128, 512, 64, 128, 2048), BF16, BF16),
        on_gpu(4096, (16, 512, 64, 128, 2048), BF16, FP8),
    ],
)
def test_attend_sparse_latents(kind, context, sizes, dtype, cache_dtype):
    num_heads, latent_dim, rope_dim, head_dim, top_k = sizes
    step = steps(context)[kind]()
    query = step.inputs(num_heads, head_dim + rope_dim, dtype=dtype)
    compressed = step.inputs(latent_dim + rope_dim, dtype=dtype, seed=1)
    expansion = normal(num_heads * 2 * head_dim, latent_dim, dtype=dtype) * latent_dim**-0.5
    table = rope_table(rope_dim, context + 64)
    latent = MLAParams(normal(latent_dim, dtype=dtype), 1e-6, table, True, expansion)
    selected = random_selection(step, step.entries(16, 1, FP32), top_k)
    positions, slots = step.tokens
    batch = SimpleNamespace(positions=positions, owners=slots, block_table=step.block_table)
    outputs = []
    for platform in (kernels(), references()):
        cache = step.entries(latent_dim + rope_dim, 1, cache_dtype).cache
        output = platform.attend_sparse_latents(
            query, compressed, latent, selected, cache, batch, 0.1
        )
        outputs.append(output[step.is_token])
    assert_near(*outputs, cache_dtype)


@pytest.mark.parametrize("num_tokens", [1, 2, 20, on_gpu(300)])
@pytest.mark.parametrize("kind", [None, "4-bit in another order", "fp8 in blocks"])
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((3, 24, 256), torch.half), on_gpu((8, 1024, 4096), BF16)]
)
def test_project_groups(num_tokens, kind, sizes, dtype):
    num_groups, _, num_inputs = sizes
    if kind in W8A8:
        projection = w8a8_projection(kind, *sizes)
    else:
        projection = Projection(random_weight(kind, dtype, *sizes))
    x = normal(num_tokens, num_groups, num_inputs, dtype=dtype)
    arguments = x, projection, integers(range(num_groups))
    got, wanted = (side.project_groups(*arguments) for side in (kernels(), references()))
    assert_near(got, wanted, BF16 if kind in W8A8 else dtype)
