import itertools
import random

import pytest
import torch

from stepgraph.kernels.batch import History, SampleRows
from stepgraph.kernels.sampling.logit_ops_reference import BanTables
from stepgraph.kernels.sampling.penalties_reference import PenaltyTables
from tests.engines import DEVICE
from tests.kernels.steps import DTYPES, floats, integers, kernels, normal, references

VOCAB = 8193
SLOTS = [2, -1, 0, 1]


def changed_columns(change, positions=(9, 9, 9, 9), dtype=torch.float32):
    """Check that `change` does the same on kernel and reference. Returns the ids it changed."""
    before = normal(4, VOCAB + 63, dtype=dtype)
    ours, reference = before.clone(), before.clone()
    for platform, logits in ((kernels(), ours), (references(), reference)):
        change(platform, logits[:, :VOCAB], SampleRows(integers(SLOTS), integers(positions)))
    torch.testing.assert_close(ours, reference)
    return [row.nonzero()[:, 0].tolist() for row in ours != before]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_masks(dtype):
    masks = normal(2, 257).view(torch.int32)
    changed = changed_columns(
        lambda platform, *rows: platform.mask_tokens(*rows, masks, integers([-1, 0, 1])),
        dtype=dtype,
    )
    assert [len(ids) > 3000 for ids in changed] == [True, False, False, True]


def test_bias():
    ids = integers([list(range(VOCAB - 1, 0, -8))] * 3)
    tables = integers([0, 2, 700]), ids, normal(*ids.shape, seed=1)
    changed = changed_columns(lambda platform, *rows: platform.add_bias(*rows, *tables))
    assert list(map(len, changed)) == [700, 0, 0, 2]


def test_penalties_rebuild_counts_and_then_update_them():
    rng = random.Random(0)
    tokens = [rng.choices([0, 5, 4096, 8192, *range(7, 7000, 7)], k=5000) for _ in range(3)]
    history = History(integers(tokens), integers([4, 3, 2500]))

    def three_steps(platform, logits, draws):
        counts = torch.full((3, VOCAB), 9, dtype=torch.int32, device=DEVICE)
        penalties = floats([[1.3, 0, 0, 1], [2, 2, 2, 1], [0.8, 0.25, -0.5, 0]])
        tables = PenaltyTables(penalties, integers([4, 0, 4500]), counts)
        for step in range(3):
            later = SampleRows(draws.slots, draws.positions + step)
            platform.penalize(logits, later, history, tables)
            platform.count_tokens(later, history, tables)

    changed = changed_columns(three_steps, positions=(4500, 1, 4, 8))
    assert changed[1:] == [[], sorted(set(tokens[0][:6])), []]


def test_each_of_a_requests_rows_has_its_own_mask_and_counts_its_own_drafts():
    history, masks = History(integers([[3, 5, 5, 4096, 7, 7]]), integers([1])), normal(8, 257)

    def change(platform, logits, draws):
        draws = SampleRows(integers([0] * 4), integers([2, 3, 4, 5]), width=4)
        counts = torch.zeros((1, VOCAB), dtype=torch.int32, device=DEVICE)
        platform.penalize(
            logits, draws, history, PenaltyTables(floats([[1, 2, 1, 1]]), integers([1]), counts)
        )

    assert changed_columns(change) == [[], [5], [5, 4096], [5, 7, 4096]]
    verify_arguments = (
        SampleRows(integers([0] * 4), integers([2] * 4), width=4),
        masks.view(torch.int32),
        integers([1]),
    )
    changed = changed_columns(
        lambda platform, logits, _: platform.mask_tokens(logits, *verify_arguments)
    )
    assert len(set(map(tuple, changed))) == 4


def test_bans():
    rules = [[1], [2], [30], [9, 31], [8, 9, 32], [7, 8, 9, 33], [9, 8, 34]]
    rules += [[n, 35] for n in range(100, 700)] + [[9, 8192]]
    offsets = itertools.accumulate(map(len, rules), initial=len(rules) + 1)
    row = [*offsets, *itertools.chain(*rules)]
    tables = BanTables(
        integers([[len(rules), 2, 4], [0, 0, 0], [len(rules), 2, 3]]), integers([row] * 3)
    )
    history = History(integers([[7, 8, 9]] * 3), integers([1, 1, 0]))
    changed = changed_columns(
        lambda platform, *rows: platform.ban_tokens(*rows, history, tables), positions=[3] * 4
    )
    assert changed == [[30, 31, 32, 33, 8192], [], [1, 2, 30, 31, 32, 8192], []]


@pytest.mark.parametrize(
    ("tokens", "budget", "forced"),
    [
        ([1, 2], 0, 3),
        ([1, 2, 9, 9], 3, None),
        ([1, 2, 9, 9, 9], 3, 3),
        ([1, 2, 9, 3], 1, 4),
        ([1, 2, 9, 3, 4], 1, 5),
        ([1, 2, 9, 3, 4, 5], 1, None),
        ([1, 2, 3, 4, 5, 1, 2, 9], 2, None),
        ([1, 2] + [9] * 5000, 5000, 3),
        ([9, 2, 9], 0, None),
    ],
    ids=lambda x: str(x)[:24],
)
def test_thinking(tokens, budget, forced):
    tables = (
        integers([tokens] * 3),
        integers([budget, -1, -1]),
        integers([1, 2]),
        integers([3, 4, 5]),
    )

    def force(platform, logits, draws):
        platform.end_thinking(logits, draws, *tables)
        possible = logits[2].isfinite().nonzero()[:, 0].tolist()
        assert possible == (list(range(VOCAB)) if forced is None else [forced])

    assert changed_columns(force, positions=[len(tokens)] * 4)[0] == []


def test_rows_may_share_one_history_of_thinking():
    tables = (integers([[-2, 3, 4, 5]]), integers([0]), integers([-2]), integers([3, 4, 5]))

    def force(platform, logits, _):
        draws = SampleRows(integers([0, -1, 0, 0]), integers([1, 0, 2, 3]))
        platform.end_thinking(logits, draws, *tables)
        assert logits[[0, 2, 3]].isfinite().nonzero()[:, 1].tolist() == [3, 4, 5]

    assert changed_columns(force)[1] == []
