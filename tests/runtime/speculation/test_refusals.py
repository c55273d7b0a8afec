import json
import shutil

import pytest

from stepgraph import SpeculativeConfig
from tests.engines import small_llm


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "needs a method or a model"),
        ({"method": "medusa"}, "method must be one of"),
        ({"method": "eagle"}, "needs a model for method 'eagle'"),
        ({"method": "ngram", "model": "x"}, "model has no effect"),
        ({"model": "x", "prompt_lookup_max": 3}, "prompt_lookup_max has no effect"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "at most"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "from 1 to 31"),
        ({"method": "mtp"}, "no layer for that"),
        ({"model": 7}, "or a Proposer class"),
        ({"model": dict}, "a subclass of Proposer"),
        ({"method": "custom_class", "model": "nowhere.Nothing"}, "cannot import"),
    ],
    ids=range(11),
)
def test_a_bad_config_is_refused_with_the_reason(tiny, fields, message):
    with pytest.raises(ValueError, match=message):
        small_llm(tiny, speculative_config=fields)


def test_vllms_spellings_and_defaults():
    config = SpeculativeConfig(model="[ngram]", prompt_lookup_max=4)
    assert (config.method, config.lookup_range) == ("ngram", (4, 4))
    assert SpeculativeConfig(method="ngram_gpu").lookup_range == (5, 5)
    assert SpeculativeConfig(method="glm4_moe_mtp").method == "mtp"
    assert SpeculativeConfig(**vars(config)) == config


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("draft_model", {"vocab_size": 600}, "vocabulary has 600 tokens, and the target's has 517"),
        ("draft_model", {"max_position_embeddings": 99}, "more than the model's 99 positions"),
        ("eagle", {"hidden_size": 128}, "states of size 128, and the target's are 64"),
        ("eagle3", {"target_hidden_size": 32}, "states of size 32"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [0, 1, 9]}, "from 0 to 3, not 9"),
        ("eagle3", {"draft_vocab_size": 200}, "has shape"),
    ],
    ids=range(6),
)
def test_a_draft_that_does_not_fit_is_refused(setup, tmp_path, name, change, message):
    target, drafting = setup(name)
    path = shutil.copytree(drafting["model"], tmp_path / "draft") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"cannot draft.*{message}"):
        small_llm(target, speculative_config=drafting | {"model": path.parent})


def test_another_vocabulary_of_the_same_size_is_refused(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "draft") / "tokenizer.json"
    fields = json.loads(path.read_text())
    vocab = fields["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="another vocabulary"):
        small_llm(tiny, speculative_config={"model": path.parent})


def test_a_head_needs_a_target_whose_states_it_can_read(setup, checkpoint):
    with pytest.raises(ValueError, match="hidden states of OPT"):
        small_llm(checkpoint("opt"), speculative_config=setup("eagle")[1])
