"""Published checkpoints, beside transformers and sentence-transformers in float32."""

import pytest
import torch

from stepgraph import LLM
from tests.checkpoints import TEXT
from tests.runtime.pooling.checkpoints import assert_close, encoded, logits_of, scores

pytestmark = [pytest.mark.slow, pytest.mark.network]

TEXTS = [
    "Marta Keller flew from Lisbon to Oslo for the United Nations.",
    "A dull film, and far too long.",
    "The ferry to the island leaves every hour.",
    "",
    "Ünï 日本 🙂 [SEP] <pad>",
    TEXT * 9,
]


def engine(name):
    """On a GPU it has the defaults, and so runs compiled in 16 bits."""
    return LLM(name, enforce_eager=not torch.cuda.is_available())


def tolerance(in_sixteen_bits):
    return in_sixteen_bits if torch.cuda.is_available() else 5e-5


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_embeddings(name):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(name, device="cpu")
    expected = theirs.encode(TEXTS, batch_size=1)
    with engine(name) as llm:
        assert_close(encoded(llm, TEXTS, "embed"), expected, tolerance(1e-3))
        similarities = theirs.similarity(expected[:1], expected)[0]
        assert_close(scores(llm, TEXTS[0], TEXTS), similarities, tolerance(2e-3))


def test_reranking():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    queries = ["When does the boat go?"] * len(TEXTS) + [TEXT * 5] * len(TEXTS)
    pairs = list(zip(queries, TEXTS * 2, strict=True))
    expected = CrossEncoder(name, device="cpu").predict(pairs, batch_size=1)
    with engine(name) as llm:
        assert_close(scores(llm, queries, TEXTS * 2), expected, tolerance(1e-2))


@pytest.mark.parametrize(
    ("name", "head", "task"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "Sequence", "classify"),
        ("dslim/bert-base-NER", "Token", "token_classify"),
    ],
)
def test_classification(name, head, task):
    expected = [x.softmax(-1) for x in logits_of(name, f"For{head}Classification", TEXTS)]
    with engine(name) as llm:
        assert_close(encoded(llm, TEXTS, task), expected, tolerance(1e-2))
