import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.engines import DEVICE
from tests.kernels.steps import floats, kernels, normal, references, sample_rows_for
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
TEMPERATURE = 0.7


def cutoffs(platform, logits):
    rows = len(SETTINGS)
    cutoff = floats([7] * rows)
    temperature = floats([TEMPERATURE] * rows)
    platform.find_cutoffs(
        logits.expand(rows, -1), sample_rows_for(rows), temperature, floats(SETTINGS), cutoff
    )
    return cutoff


def kept(platform, logits):
    return (logits >= cutoffs(platform, logits)[:, None]) & logits.isfinite()


def make_logits(kind):
    logits = normal(1, VOCAB)
    if kind == "masked":
        logits[:, 20:] = -torch.inf
    return {"peaked": logits * 4, "tied": (logits * 3).round()}.get(kind, logits)


def assert_nearly_equal(ours, theirs):
    """Where thousands are kept, rounding in a sum can move the cutoff by a token or two."""
    assert ((ours != theirs).sum(1) <= theirs.sum(1) // 2000).all(), (ours.sum(1), theirs.sum(1))


@pytest.mark.parametrize("kind", [slow("flat"), "peaked", slow("tied"), slow("masked")])
def test_cutoffs_match_the_reference(kind):
    assert_nearly_equal(kept(kernels(), make_logits(kind)), kept(references(), make_logits(kind)))


@pytest.mark.parametrize("kind", ["flat", "peaked", "masked"])
def test_the_reference_keeps_what_transformers_keeps(kind):
    expected = []
    for min_p, top_k, top_p in SETTINGS:
        logits = MinPLogitsWarper(float(min_p))(None, make_logits(kind).double() / TEMPERATURE)
        logits = TopKLogitsWarper(top_k or VOCAB)(None, logits)
        expected.append(
            TopPLogitsWarper(top_p)(None, logits).isfinite() if top_p < 1 else logits.isfinite()
        )
    assert_nearly_equal(kept(references(), make_logits(kind)), torch.cat(expected))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, slow(torch.inf), slow(-torch.inf)])
@pytest.mark.parametrize("where", [slice(5, 6), slice(None)], ids=["one", "all"])
def test_the_search_ends_on_a_non_finite_row(value, where):
    logits = normal(1, 300)
    logits[:, where] = value
    assert cutoffs(kernels(), logits)[0] == -torch.inf
