import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.engines import DEVICE
from tests.kernels.steps import draws_for, floats, kernels, normal, references
from tests.marks import slow

VOCAB = 151_936 if DEVICE == "cuda" else 9001
SETTINGS = [
    (0, 0, 1),
    (0.05, 0, 1),
    (1, 0, 1),
    (0, 1, 1),
    (0, 50, 1),
    (0, 5000, 1),
    (0, 0, 1e-30),
    (0, 0, 0.5),
    (0, 0, 0.99),
    (0, 50, 0.9),
    (0.01, 0, 0.8),
    (0.2, 40, 0.95),
]
HEAT = 0.7


def cutoffs(platform, scores):
    rows = len(SETTINGS)
    cutoff = floats([7] * rows)
    heat = floats([HEAT] * rows)
    platform.find_cutoffs(scores.expand(rows, -1), draws_for(rows), heat, floats(SETTINGS), cutoff)
    return cutoff


def kept(platform, scores):
    return (scores >= cutoffs(platform, scores)[:, None]) & scores.isfinite()


def logits(kind):
    scores = normal(1, VOCAB)
    if kind == "masked":
        scores[:, 20:] = -torch.inf
    return {"peaked": scores * 4, "tied": (scores * 3).round()}.get(kind, scores)


def assert_nearly_equal(ours, theirs):
    """Where thousands are kept, rounding in a sum can move the edge by a token or two."""
    assert ((ours != theirs).sum(1) <= theirs.sum(1) // 2000).all(), (ours.sum(1), theirs.sum(1))


@pytest.mark.parametrize("kind", [slow("flat"), "peaked", slow("tied"), slow("masked")])
def test_cutoffs_match_the_twin(kind):
    assert_nearly_equal(kept(kernels(), logits(kind)), kept(references(), logits(kind)))


@pytest.mark.parametrize("kind", ["flat", "peaked", "masked"])
def test_the_twin_keeps_what_transformers_keeps(kind):
    expected = []
    for min_p, top_k, top_p in SETTINGS:
        scores = MinPLogitsWarper(float(min_p))(None, logits(kind).double() / HEAT)
        scores = TopKLogitsWarper(top_k or VOCAB)(None, scores)
        expected.append(
            TopPLogitsWarper(top_p)(None, scores).isfinite() if top_p < 1 else scores.isfinite()
        )
    assert_nearly_equal(kept(references(), logits(kind)), torch.cat(expected))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, slow(torch.inf), slow(-torch.inf)])
@pytest.mark.parametrize("where", [slice(5, 6), slice(None)], ids=["one", "all"])
def test_the_search_ends_on_a_broken_row(value, where):
    scores = normal(1, 300)
    scores[:, where] = value
    assert cutoffs(kernels(), scores)[0] == -torch.inf
