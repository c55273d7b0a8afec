import json
import shutil

import pytest

from stepgraph import SpeculativeConfig
from tests.checkpoints import edit_config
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
        ({"method": "ngram", "parallel_drafting": True}, "parallel_drafting needs method"),
        ({"method": "mtp", "use_heterogeneous_vocab": True}, "needs method 'draft_model'"),
        ({"model": "x", "parallel_drafting": True, "num_speculative_tokens": 17}, "at most 16"),
    ],
    ids=range(14),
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
        ("pard", {"pard_token": None}, "names no mask token"),
        ("pard", {"pard_token": 517}, "pard_token must be .* from 0 to 516"),
    ],
    ids=range(8),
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
    with pytest.raises(ValueError, match=r"another vocabulary.*use_heterogeneous_vocab"):
        small_llm(tiny, speculative_config={"model": path.parent})


@pytest.mark.parametrize(
    ("name", "fields", "change", "message"),
    [
        ("eagle", {"method": None, "parallel_drafting": True}, {}, "not 'eagle'"),
        ("eagle3", {"method": None, "use_heterogeneous_vocab": True}, {}, "not 'eagle3'"),
        (
            "eagle3",
            {"parallel_drafting": True},
            {"ptd_token_id": 5},
            "lacks the weight mask_hidden",
        ),
        ("pard", {"num_speculative_tokens": 9}, {"num_attention_heads": 16}, "8 heads.*at most 8"),
        (
            "pard",
            {"parallel_drafting": None, "num_speculative_tokens": 17},
            {},
            "at most 16.*parallel_drafting=False",
        ),
    ],
    ids=range(5),
)
def test_an_option_that_the_drafter_lacks_is_refused(
    setup, tmp_path, name, fields, change, message
):
    target, drafting = setup(name)
    folder = shutil.copytree(drafting["model"], tmp_path / "draft")
    edit_config(folder, **change)
    with pytest.raises(ValueError, match=message):
        small_llm(target, speculative_config=drafting | fields | {"model": folder})


def test_parallel_drafts_need_room_for_their_masks(setup):
    target, drafting = setup("pard")
    with pytest.raises(ValueError, match="max_num_batched_tokens=5 has no room for 3 drafts"):
        small_llm(target, speculative_config=drafting, max_num_batched_tokens=5, max_num_seqs=1)


@pytest.mark.slow
def test_another_vocabulary_needs_its_tokenizer(setup, tmp_path):
    target, drafting = setup("other-vocabulary")
    without = shutil.ignore_patterns("tokenizer*")
    folder = shutil.copytree(drafting["model"], tmp_path / "draft", ignore=without)
    with pytest.raises(ValueError, match=r"needs both tokenizers: .*draft") as error:
        small_llm(target, speculative_config=drafting | {"model": folder})
    assert "skip_tokenizer_init" not in str(error.value)


def test_a_head_needs_a_target_whose_states_it_can_read(setup, checkpoint):
    with pytest.raises(ValueError, match="hidden states of OPT"):
        small_llm(checkpoint("opt"), speculative_config=setup("eagle")[1])
