"""Sequences cut into steps give what whole sequences give, by formulas that keep no state."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F

from stepgraph.kernels.platforms import find_platform
from stepgraph.kernels.recurrent import tiles
from stepgraph.kernels.recurrent.calls import GatedNorm
from stepgraph.kernels.recurrent.state_spec import MAX_QUERY_LEN, LinearAttentionSpec, max_unfolded
from tests.kernels.recurrent.layers import LAYERS, PUBLISHED, Steps
from tests.kernels.steps import DTYPES, TOLERANCE, normal
from tests.marks import grid

PLATFORMS = ["torch", "triton"]
QUICK = [(name, platform, torch.float32) for name in LAYERS for platform in PLATFORMS]
QUICK.remove(("mamba-2", "triton", torch.float32))  # 20 s in the interpreter
CASES = grid(LAYERS, PLATFORMS, DTYPES, quick=QUICK) + [
    pytest.param(name, "triton", torch.bfloat16, marks=pytest.mark.gpu) for name in PUBLISHED
]


def steps_of(name, platform, dtype, query_len=1):
    return Steps(find_platform(platform), (LAYERS | PUBLISHED)[name](dtype, query_len))


def check(steps, used_entries):
    assert torch.tensor(steps.errors).max() < TOLERANCE[steps.layer.dtype]
    for state in steps.layer.states:
        is_untouched = state.flatten(1).isnan().all(1).tolist()
        assert all(is_untouched[x] for x in range(len(state)) if x not in used_entries)


@pytest.mark.parametrize(("name", "platform", "dtype"), CASES)
def test_chunked_prefill_mixed_steps_and_decoding(name, platform, dtype):
    steps = steps_of(name, platform, dtype)
    long = steps.sequence(slot=2, entry=5, length=160, prefill_len=140, seed=1, snapshots={64: 6})
    short = steps.sequence(slot=0, entry=3, length=30, prefill_len=1, seed=2)
    steps.mixed((short, 1), (long, 62))
    steps.mixed((short, 1), (long, 1))
    steps.mixed((short, 1), (long, 77))  # its first chunk is one token, which ends at a snapshot
    for _ in range(18):
        steps.decode((long, 1, 1), (short, 1, 1))

    # Another sequence takes the short one's slot and entry, and starts from the snapshot.
    fork = dataclasses.replace(
        long, slot=0, entry=3, position=64, source=6, prefill_len=66, snapshots={}
    )
    steps.mixed((long, 1), (fork, 2))
    steps.decode((fork, 1, 1))
    check(steps, used_entries={3, 5, 6})


@pytest.mark.parametrize(("name", "platform", "dtype"), CASES)
@pytest.mark.parametrize("query_len", [3, pytest.param(16, marks=pytest.mark.slow)])
def test_rejected_drafts_leave_no_trace(name, platform, dtype, query_len):
    chance = random.Random(0)
    steps = steps_of(name, platform, dtype, query_len)
    first = steps.sequence(slot=1, entry=7, length=300, prefill_len=50, seed=1, snapshots={64: 2})
    second = steps.sequence(slot=3, entry=4, length=300, prefill_len=2, seed=2)
    steps.mixed((first, 50), (second, 2))
    while first.position < 75:
        # The second keeps nothing at times, as after a failed sample.
        counts = [chance.randint(1, query_len) for _ in range(2)]
        kept = chance.randint(counts[0] // 2 + 1, counts[0]), chance.randint(0, counts[1])
        steps.decode((first, counts[0], kept[0]), (second, counts[1], kept[1]), query_len=query_len)
        if chance.random() < 0.2:
            steps.decode((first, 1, 1))

    # The snapshot is at its position, though a verify step jumped over that.
    fork = dataclasses.replace(
        first, slot=0, entry=1, position=64, source=2, prefill_len=70, snapshots={}
    )
    steps.mixed((second, 1), (fork, 6))
    check(steps, used_entries={1, 2, 4, 7})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated delta net", "mamba-2"])
def test_a_program_that_takes_a_whole_head(monkeypatch, name):
    """Large batches get such tiles."""
    for_decode = tiles.for_decode
    monkeypatch.setattr(tiles, "for_decode", lambda heads, *_: for_decode(heads, 9999, 1, 2))
    test_rejected_drafts_leave_no_trace(name, "triton", DTYPES[-1], query_len=2)


@pytest.mark.parametrize("query_len", range(1, MAX_QUERY_LEN + 1))
def test_the_kernels_tile_covers_the_ring(query_len):
    spec = LinearAttentionSpec(1, 1, 16, 16)
    _, ring, _ = spec.tensors(spec.best_checkpoint_interval(query_len), query_len)
    assert max_unfolded(ring.shape[0]) >= ring.shape[0] - query_len


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_repeated_token_does_not_upset_the_delta_rule(platform):
    """Equal keys, with beta near 1 and no decay, make a chunk's triangular system its hardest."""
    steps = steps_of("gated delta net", platform, DTYPES[-1])
    sequence = steps.sequence(slot=0, entry=0, length=130, prefill_len=130, seed=1)
    sequence.inputs[:] = sequence.inputs[0].clone()
    sequence.inputs[:, -4:] = torch.tensor([-9, -9, 9, 9])
    sequence.wanted = steps.layer.whole(sequence.inputs)
    steps.mixed((sequence, 130))
    check(steps, used_entries={0})


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("group_size", "weight_size", "norm_before_gate"),
    [(24, 24, True), (40, 1200, False), (1200, 1200, False)],
)
def test_gated_norm(platform, dtype, group_size, weight_size, norm_before_gate):
    x = normal(5, 1200, dtype=dtype)
    gate = normal(5, 1300, seed=1, dtype=dtype)[:, 100:]
    norm = GatedNorm(normal(weight_size, seed=2, dtype=dtype), group_size, 0.1, norm_before_gate)
    gated = x.double() * F.silu(gate.double())
    squares = (x.double() if norm_before_gate else gated).view(5, -1, group_size).square()
    rms = (squares.mean(2) + 0.1).sqrt().repeat_interleave(group_size, 1)
    wanted = gated / rms * norm.weight.repeat(1200 // weight_size)
    got = find_platform(platform).gated_rms_norm(x, gate, norm)
    torch.testing.assert_close(got.double(), wanted, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
