"""A draft model with another tokenizer. `test_learned.py` checks its logits."""

import pytest
import torch

from stepgraph.runtime.speculation.vocabulary_map import VocabularyMap
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import BOS, EOS, VOCAB_SIZE
from tests.engines import greedy, prompts_of, run, tokens_of
from tests.runtime.speculation.drafters import acceptance, speculating
from tests.runtime.speculation.vocabularies import DRAFT_VOCAB_SIZE, expected_maps


def load(name):
    from transformers import AutoTokenizer

    return Tokenizer(AutoTokenizer.from_pretrained(name))


def shared_tokens(vocabulary_map):
    shared = (~vocabulary_map.is_unshared).nonzero()[:, 0].tolist()
    return dict(zip(shared, vocabulary_map.to_target[shared].tolist(), strict=True))


def test_byte_level_and_sentencepiece_tokens_match_by_their_bytes(setup):
    target, drafting = setup("other-vocabulary")
    to_draft, to_target = expected_maps(drafting["model"])
    byte_level = load(target), VOCAB_SIZE
    sentencepiece = load(drafting["model"]), DRAFT_VOCAB_SIZE
    forward = VocabularyMap.between(*byte_level, *sentencepiece)
    assert forward.to_draft.tolist() == to_draft
    assert shared_tokens(forward) == to_target
    backward = VocabularyMap.between(*sentencepiece, *byte_level)
    assert shared_tokens(backward) == {theirs: ours for ours, theirs in to_target.items()}


def test_a_base_model_reads_the_eos_of_its_chat_model_as_it_is(tiny):
    """As in Qwen2.5, they have the same tokens, and differ in which one is EOS."""
    chat, base = load(tiny), load(tiny)
    base.wrapped.eos_token = base.wrapped.bos_token
    vocabulary_map = VocabularyMap.between(chat, VOCAB_SIZE, base, VOCAB_SIZE)
    for table in (vocabulary_map.to_draft, vocabulary_map.to_target):
        assert table[[BOS, EOS]].tolist() == [BOS, EOS]


def test_no_id_is_past_a_model_that_is_smaller_than_its_tokenizer(setup):
    target, drafting = setup("other-vocabulary")
    vocabulary_map = VocabularyMap.between(load(target), 300, load(drafting["model"]), 40)
    assert vocabulary_map.to_draft.max() < len(vocabulary_map.to_target) == 40
    assert vocabulary_map.to_target.max() < len(vocabulary_map.to_draft) == 300


@pytest.mark.slow
def test_it_needs_no_tokenizer_in_the_engine_and_explains_itself(setup, llm, capsys):
    target, drafting = setup("other-vocabulary")
    with speculating(target, drafting, skip_tokenizer_init=True) as drafted:
        ours, plain = (tokens_of(run(x, prompts_of(9), greedy(40))) for x in (drafted, llm))
        assert acceptance(drafted)[1][0] > 0
        drafted.explain()
    assert ours == plain
    num_shared = len(expected_maps(drafting["model"])[1])
    assert f"{num_shared} of the target's 517 tokens" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
@pytest.mark.network
def test_gpt2_reads_smollm2s_tokens_as_the_same_text():
    target, draft = load("HuggingFaceTB/SmolLM2-135M-Instruct"), load("openai-community/gpt2")
    vocabulary_map = VocabularyMap.between(target, 49152, draft, 50257)
    shared = shared_tokens(vocabulary_map)
    assert shared.pop(draft.wrapped.eos_token_id) == target.wrapped.eos_token_id
    assert len(shared) > 30000
    assert all(draft.decode([x], False) == target.decode([y], False) for x, y in shared.items())
    text = "The tide went out at four,\n\tand the café closed."
    (tokens,) = target.encode([text], False)
    assert draft.decode(vocabulary_map.to_draft[torch.tensor(tokens)].tolist(), False) == text
