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
