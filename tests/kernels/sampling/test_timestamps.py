import random
from types import SimpleNamespace

import pytest
import torch

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.sampling.timestamps_reference import TimestampIds
from tests.kernels.steps import DTYPES, integers, kernels, normal, references

VOCAB, EOS, FIRST = 8300, 8190, 8200
IDS = TimestampIds(EOS, FIRST, FIRST + 5)
START = 3
TRANSCRIPTS = [
    [],
    [FIRST],
    [FIRST + 2, 7],
    [FIRST, 7, 8, FIRST + 40],
    [FIRST, 7, FIRST + 40, FIRST + 40],
    [FIRST, 7, FIRST + 40, FIRST + 45, 9, 9],
    [FIRST, 7, VOCAB - 1],
    [FIRST, 7, VOCAB - 1, VOCAB - 1, 7],
    [7, 8],
]


def transformers_rules(transcript, logits):
    from transformers.generation import WhisperTimeStampLogitsProcessor

    config = SimpleNamespace(
        no_timestamps_token_id=FIRST - 1, eos_token_id=EOS, max_initial_timestamp_index=5
    )
    tokens = torch.tensor([[0] * START + transcript])
    return WhisperTimeStampLogitsProcessor(config, START)(tokens, logits[None].cpu())[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("platform", [kernels, references])
@pytest.mark.parametrize("text_bonus", [0, 4])
def test_the_rules_are_those_of_transformers(platform, dtype, text_bonus):
    """With the bonus, the best text token is likelier than all timestamps."""
    count = len(TRANSCRIPTS)
    slots = random.Random(0).sample(range(count), count)
    # What lies before a transcript or after its end must not count.
    tokens = [[VOCAB - 1] * 12 for _ in range(count + 2)]
    for slot, transcript in zip(slots, TRANSCRIPTS, strict=True):
        tokens[slot][START : START + len(transcript)] = transcript
    positions = [START + len(transcript) for transcript in TRANSCRIPTS]
    # The last rows are padding, one without rules, and one that samples an init token.
    draws = SampleRows(integers([*slots, -1, count, count + 1]), integers([*positions, 5, 5, 2]))
    starts = integers([START] * count + [-1, START])
    before = normal(count + 3, VOCAB + 20, dtype=dtype)
    before[:, [11, EOS]] = 3.0 + text_bonus
    before[:, FIRST - 1] = 20
    logits = before.clone()

    platform().mask_timestamps(logits[:, :VOCAB], draws, integers(tokens), starts, IDS)

    expected = before.cpu().clone()
    for row, transcript in enumerate(TRANSCRIPTS):
        expected[row, :VOCAB] = transformers_rules(transcript, before[row, :VOCAB])
    assert torch.equal(logits.cpu(), expected)
    assert logits[2, 11].isfinite() == bool(text_bonus)
