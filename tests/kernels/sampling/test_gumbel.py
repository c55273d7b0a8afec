import pytest
import torch

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.sampling.gumbel_reference import FAILED, gumbel_noise
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    floats,
    integers,
    kernels,
    normal,
    references,
    sample_rows_for,
)
from tests.statistics import assert_drawn_from


def sample(platform, logits, temperatures, cutoff=None, draws=None):
    rows = len(logits)
    sampled, seeds = integers([-7] * rows), integers([[row, -row] for row in range(rows)])
    platform.draw(
        logits, draws or sample_rows_for(rows), floats(temperatures), seeds, cutoff, sampled
    )
    return sampled.tolist()


def sample_many(logits, count, temperature=1.0, first_position=0):
    """One seed at many positions. A CPU uses the reference: the interpreter is too slow."""
    positions = torch.arange(count, dtype=torch.int32, device=DEVICE) + first_position
    draws, sampled = SampleRows(torch.zeros_like(positions), positions), torch.empty_like(positions)
    platform = kernels() if DEVICE == "cuda" else references()
    seed = integers([[5, 0]])
    platform.draw(logits.expand(count, -1), draws, floats([temperature]), seed, None, sampled)
    return sampled


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_samples_match_the_reference_on_logits_sliced_from_a_padded_vocabulary(dtype):
    padded = normal(6, 8256, dtype=dtype)
    padded[:, 8193:] = 1e4
    logits, temperatures = padded[:, :8193], [0, 1e-30, 0.3, 1, 4, 1e30]
    assert sample(kernels(), logits, temperatures) == sample(
        references(), logits.contiguous(), temperatures
    )
    cutoff = floats([3, 3, 2, 1, 3, -torch.inf])
    assert sample(kernels(), logits, temperatures, cutoff) == sample(
        references(), logits, temperatures, cutoff
    )


@pytest.mark.parametrize("platform", [kernels, references])
def test_a_non_finite_row_fails_alone(platform):
    logits = normal(5, 8193)
    logits[0], logits[1, 8192], logits[2, 5], logits[3] = (
        -torch.inf,
        torch.nan,
        torch.inf,
        torch.nan,
    )
    logits[4, 8192] = 100
    for temperature in (0, 1):
        assert sample(platform(), logits, [temperature] * 5) == [FAILED] * 4 + [8192]


@pytest.mark.parametrize("platform", [kernels, references])
def test_greedy_takes_the_lowest_of_tied_ids_and_padding_samples_nothing(platform):
    logits = torch.zeros(2, 5000, device=DEVICE)
    logits[:, [4500, 77, 78]] = 1
    draws = SampleRows(integers([-1, 0]), integers([0, 0]))
    assert sample(platform(), logits, [0, 0], draws=draws) == [-7, 77]


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_samples_follow_the_softmax(temperature):
    logits = normal(1, 60)
    tokens = sample_many(logits, 50_000, temperature)
    assert_drawn_from(tokens, (logits[0] / temperature).softmax(0))


def test_the_only_allowed_token_is_always_sampled():
    logits = torch.full((1, 16), -torch.inf, device=DEVICE)
    logits[0, 5] = -1e4
    assert sample_many(logits, 500_000).unique().tolist() == [5]


def test_noise_has_the_tail_of_a_gumbel_distribution():
    noise = gumbel_noise(
        integers([[1, 2]] * 64), integers(list(range(64))), integers(range(262_144))
    )
    assert noise.isfinite().all()
    assert 65 < (noise > 12).sum() < 145  # 2^24 * exp(-12) is 103


@pytest.mark.gpu
def test_a_far_tail_is_hit_as_often_as_it_should_be():
    logits = torch.full((1, 262_144), -20.5, device=DEVICE)
    logits[0, 0] = 0
    hits = sum(
        sample_many(logits, 10_000, 1, 10_000 * batch).count_nonzero() for batch in range(10)
    )
    assert 15 < hits < 55


@pytest.mark.gpu
def test_rows_past_two_billion_logits():
    logits = torch.zeros((15_408, 151_936), dtype=torch.bfloat16, device=DEVICE)
    rows = torch.arange(len(logits), device=DEVICE)
    logits[rows, rows] = 1
    assert sample(kernels(), logits, [0] * len(logits)) == rows.tolist()
