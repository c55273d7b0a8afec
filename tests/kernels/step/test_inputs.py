import pytest
import torch

from tests.kernels.steps import STEPS, integers, kernels, prepared_step, references


@pytest.mark.parametrize("rows", [*STEPS.values(), [(5, 1, 0), (30, 1200, 0)]])
def test_inputs_and_commits_match_the_reference(rows):
    steps = {platform: prepared_step(platform, rows) for platform in (kernels(), references())}
    assert steps[kernels()].values() == steps[references()].values()
    for platform, step in steps.items():
        sampled = integers([-1, *range(40, 39 + len(step.last))])
        platform.commit_step(step.state, step.batch.rows, step.draws, sampled)
    assert steps[kernels()].values() == steps[references()].values()


@pytest.mark.parametrize(
    ("lens", "num_splits"),
    [
        ([1000, 2000, 3000, 4100], 10),  # an even share would give 14
        ([330] * 11, 11),
        ([9000, *[20] * 10], 22),  # short rows take no splits from the long one
        ([500] * 40, 40),  # there are too many rows to meet the target
    ],
)
def test_kv_splits_fit_in_one_wave_where_they_can(lens, num_splits):
    """The target is 12."""
    rows = [(length - 1, 1, 0) for length in lens]
    ours, expected = (prepared_step(x, rows, 8, 1) for x in (kernels(), references()))
    assert ours.values() == expected.values()
    assert ours.batch.decode_work[0, 0] == num_splits


def test_padding_writes_nowhere_and_unfinished_prompts_sample_nothing():
    step = prepared_step(kernels(), [(4, 1, 0), (2, 3, 9)])
    assert step.batch.positions.tolist() == [4, 2, 3, 4, 0, 0]
    assert step.batch.owners[4:].tolist() == [-1, -1]
    assert (step.draws.slots >= 0).tolist() == [True, False, False, False]


@pytest.mark.parametrize("count", [0, 3, 9000])
def test_only_the_listed_writes_are_applied(count):
    writes = integers([[count, 0], *([2 * index, index + 1] for index in range(9001))])
    memories = [integers([0] * 20000) for _ in range(2)]
    kernels().apply_writes(memories[0], writes)
    references().apply_writes(memories[1], writes)
    assert torch.equal(*memories)
    assert memories[0].count_nonzero() == count
