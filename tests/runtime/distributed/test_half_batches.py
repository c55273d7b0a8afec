"""The halves of a split step have its tokens, and the rows of two steps of chunked prefill."""

import pytest
import torch

from stepgraph.runtime.distributed.half_batches import HalfBatches
from stepgraph.runtime.limits import Limits
from tests.kernels.steps import kernels, prepared_step, references
from tests.marks import slow


@pytest.mark.parametrize("platform", [references, slow(kernels)])
@pytest.mark.parametrize(
    ("rows", "first", "second"),
    [
        # Each row is (cached tokens, new tokens), and the step has two tokens of padding.
        ([(7, 1), (3, 12), (0, 3)], [(7, 1), (3, 8)], [(11, 4), (0, 3)]),
        ([(0, 6), (0, 2)], [(0, 5)], [(5, 1), (0, 2)]),
        ([(0, 4), (2, 2)], [(0, 4)], [(2, 2)]),
        ([(x, 1) for x in (9, 8, 7, 6, 5)], [(9, 1), (8, 1), (7, 1), (6, 1)], [(5, 1)]),
        ([(9, 1)], [(9, 1)], []),
    ],
    ids=["inside a chunk", "before its last token", "between rows", "decode", "only padding"],
)
def test_a_step_is_cut_at_its_middle_token(platform, rows, first, second):
    step = prepared_step(references(), [(*row, 0) for row in rows])
    computed = step.state.computed.clone()
    limits = Limits(64, len(computed), 64, 16, 500)
    halves = HalfBatches(platform(), step.state, limits, num_kv_heads=2).prepare(step.batch)

    assert torch.equal(torch.cat([tokens for tokens, _ in halves]), step.tokens)
    for name in ("positions", "owners"):
        joined = torch.cat([getattr(batch, name) for _, batch in halves])
        assert torch.equal(joined, getattr(step.batch, name))
    for (_, batch), expected in zip(halves, (first, second), strict=True):
        lens = [(total - new, new) for _, _, new, total in batch.rows.tolist()]
        assert lens == expected + [(0, 0)] * (len(lens) - len(expected))
        assert batch.is_decode_step == step.batch.is_decode_step
        assert batch.decode_work[0, 0] == sum(new == 1 for _, new in expected)
    assert torch.equal(step.state.computed, computed)
