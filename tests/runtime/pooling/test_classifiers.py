import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stepgraph import PoolingParams, PoolingRequestOutput
from tests.checkpoints import EOS, TEXT, randomized
from tests.engines import engine_of
from tests.marks import grid, slow
from tests.runtime.lora.adapters import _with_adapter, save_adapter
from tests.runtime.multimodal.checkpoints import rewrite
from tests.runtime.pooling.checkpoints import (
    ENCODERS,
    QUERIES,
    TEXTS,
    assert_close,
    encoded,
    logits_of,
    pooling_llm,
    save_model,
)

SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
LOGITS = PoolingParams(use_activation=False)
DECODERS = ("qwen3", "llama", "gpt2", "gemma2", "phi3", "gpt_neox")
LABELS = {"id2label": {0: "no", 1: "maybe", 2: "yes"}}
PAIRS = [{"prompt": a, "text_pair": b} for a, b in zip(QUERIES, TEXTS, strict=True)]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_model("bert", tmp_path_factory.mktemp("bert"), SEQUENCE, **LABELS)


@pytest.fixture(scope="module")
def classifier(bert):
    with pooling_llm(bert) as llm:
        yield llm


@pytest.mark.parametrize(
    ("family", "head"),
    grid(
        (*ENCODERS, *DECODERS),
        (SEQUENCE, TOKEN),
        quick=[("mpnet", SEQUENCE), ("modernbert", TOKEN), ("qwen3", SEQUENCE), ("gpt2", TOKEN)],
    ),
)
def test_logits_match_transformers(tmp_path, family, head):
    """transformers reads a decoder's last token that is not padding."""
    folder = save_model(family, tmp_path, head, **LABELS)
    task = "classify" if head == SEQUENCE else "token_classify"
    texts = [*TEXTS, "a </s> [PAD] b</s></s>"]
    with pooling_llm(folder) as llm:
        assert llm.get_supported_tasks()[0] == task
        assert_close(encoded(llm, texts, task, LOGITS), logits_of(folder, head, texts))
        assert_close(encoded(llm, PAIRS, task, LOGITS), logits_of(folder, head, QUERIES, TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet"])
def test_compiled_classifiers_match_transformers(tmp_path, family):
    folder = save_model(family, tmp_path, SEQUENCE, **LABELS)
    with pooling_llm(folder, compilation_config=3) as llm:
        ours = encoded(llm, PAIRS, "classify", LOGITS)
    assert_close(ours, logits_of(folder, SEQUENCE, QUERIES, TEXTS))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet", "qwen3"])
def test_sixteen_bits_stay_close(tmp_path, family):
    folder = save_model(family, tmp_path, TOKEN, **LABELS)
    with pooling_llm(folder, compilation_config=3, dtype="float16") as llm:
        ours = encoded(llm, PAIRS, "token_classify", LOGITS)
    assert_close(ours, logits_of(folder, TOKEN, QUERIES, TEXTS), 5e-2)


@pytest.mark.parametrize(
    "fields",
    [
        {"classifier_pooling": "mean", "norm_bias": True, "attention_bias": True, "mlp_bias": True},
        slow({"classifier_bias": True, "classifier_activation": "silu", "local_attention": 7}),
    ],
)
def test_modernbert_with_the_config_of_transformers_4(tmp_path, fields):
    folder = save_model("modernbert", tmp_path, SEQUENCE, **fields)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    older = {"global_rope_theta": 500.0, "local_rope_theta": 40.0, "global_attn_every_n_layers": 2}
    (folder / "config.json").write_text(json.dumps(config | older))
    with pooling_llm(folder) as llm:
        assert_close(encoded(llm, TEXTS, "classify", LOGITS), logits_of(folder, SEQUENCE, TEXTS))


def test_classify_gives_probabilities_and_the_label(classifier, bert):
    outputs = classifier.classify(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
    expected = [logits.softmax(0) for logits in logits_of(bert, SEQUENCE, TEXTS)]
    assert_close([x.outputs.probs for x in outputs], expected)
    labels = [LABELS["id2label"][int(probs.argmax())] for probs in expected]
    assert [(x.outputs.label, x.outputs.num_classes) for x in outputs] == [(x, 3) for x in labels]


def test_each_prompt_has_its_own_params(classifier, bert):
    params = [LOGITS, PoolingParams(), PoolingParams(use_activation=False)] * 2
    logits = logits_of(bert, SEQUENCE, TEXTS)
    expected = [x.softmax(0) if index % 3 == 1 else x for index, x in enumerate(logits)]
    assert_close(encoded(classifier, TEXTS, "classify", params), expected)


@pytest.mark.parametrize(
    ("problem", "activation"),
    [("multi_label_classification", torch.sigmoid), slow("regression", torch.clone)],
)
def test_the_problem_type_chooses_the_activation(bert, problem, activation):
    calibration = {"logit_mean": 0.5, "logit_sigma": 2.0}
    overrides = {"problem_type": problem}
    with pooling_llm(bert, hf_overrides=overrides, pooler_config=calibration) as llm:
        ours = encoded(llm, TEXTS, "classify")
    assert_close(ours, [activation((x - 0.5) / 2) for x in logits_of(bert, SEQUENCE, TEXTS)])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [5, 30, 31])
def test_truncation_cuts_the_longer_text(classifier, bert, length, side):
    options = {"truncation": "longest_first", "max_length": length}
    theirs = transformers.AutoTokenizer.from_pretrained(bert, truncation_side=side)
    kwargs = options | {"truncation_side": side}
    outputs = classifier.classify(PAIRS, tokenization_kwargs=kwargs, use_tqdm=False)
    assert [x.prompt_token_ids for x in outputs] == theirs(QUERIES, TEXTS, **options).input_ids


@pytest.mark.parametrize("form", ["{} [SEP] {}", "[CLS] {} [SEP] {} [SEP]"])
def test_a_template_gives_an_encoder_its_special_tokens_once(classifier, form):
    template = form.format("{{ messages[0].content }}", "{{ messages[1].content }}")
    params = PoolingParams(extra_kwargs={"chat_template": template})
    (output,) = classifier.classify(PAIRS[0], pooling_params=params, use_tqdm=False)
    assert output.prompt_token_ids == classifier.get_tokenizer().encode(QUERIES[0], TEXTS[0])


def test_a_huge_text_in_a_pair_is_cut_or_refused_quickly(classifier):
    pair = {"prompt": "tide", "text_pair": TEXT * 20000}
    (output,) = classifier.classify(pair, truncate_prompt_tokens=-1, use_tqdm=False)
    assert len(output.prompt_token_ids) == 100
    with pytest.raises(ValueError, match="far more than max_model_len"):
        classifier.classify(pair)


def save_reward_model(folder, architecture, num_labels):
    """Qwen's layout, for which transformers has no class. Also returns its logits' function."""
    save_model("qwen2", folder, "ForCausalLM")
    backbone = transformers.AutoModel.from_pretrained(folder)
    layers = (torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, num_labels))
    score = randomized(torch.nn.Sequential(*layers)).requires_grad_(False)
    weights = load_file(folder / "model.safetensors") | score.state_dict(prefix="score.")
    save_file(weights, folder / "model.safetensors")
    rewrite(folder / "config.json", architectures=[architecture])
    return lambda ids: score(backbone(torch.tensor([ids])).last_hidden_state[0].detach())


def test_a_reward_for_every_token_or_for_every_step(tmp_path):
    logits = save_reward_model(tmp_path, "Qwen2ForProcessRewardModel", 2)
    ids = [5, 9, EOS, *range(20, 70), EOS, 7, EOS]
    steps = torch.tensor(ids) == EOS
    with pooling_llm(tmp_path, pooler_config={"pooling_type": "STEP", "step_tag_id": EOS}) as llm:
        params = [PoolingParams(), PoolingParams(step_tag_id=9), PoolingParams(step_tag_id=4)]
        params.append(PoolingParams(returned_token_ids=np.array([1, 0]), use_activation=False))
        outputs = llm.encode([ids] * 4, params, pooling_task="token_classify", use_tqdm=False)
    probs = logits(ids).softmax(1)
    expected = [probs[steps], probs[1:2], probs[:0], logits(ids)[steps].flip(1)]
    assert_close([x.outputs.data for x in outputs], expected)
    assert all(type(x) is PoolingRequestOutput and not x.num_cached_tokens for x in outputs)


@pytest.mark.slow
def test_an_outcome_reward_model_gives_raw_rewards_and_survives_restarts(tmp_path, monkeypatch):
    logits = save_reward_model(tmp_path, "Qwen2ForRewardModel", 1)
    prompts = [list(range(5, 5 + length)) for length in (70, 3, 50, 9)]
    with pooling_llm(tmp_path) as llm:
        engine, whole = engine_of(llm), llm.executor.next_output

        def restarting(finished):
            with engine.driver.exclusive():
                engine.core.recover()
            return whole(finished)

        monkeypatch.setattr(llm.executor, "next_output", restarting)
        assert_close(encoded(llm, prompts, "token_classify"), map(logits, prompts))


@pytest.mark.slow
@pytest.mark.parametrize("is_cross_encoder", [False, True])
def test_a_classifier_can_embed_without_its_head(bert, tmp_path, is_cross_encoder):
    from sentence_transformers import CrossEncoder

    if is_cross_encoder:
        CrossEncoder(str(bert), device="cpu").save(str(tmp_path), create_model_card=False)
    backbone = transformers.AutoModel.from_pretrained(bert)
    with pooling_llm(tmp_path if is_cross_encoder else bert, convert="embed") as llm:
        (output,) = llm.embed("the tide", use_tqdm=False)
    first = backbone(torch.tensor([output.prompt_token_ids])).last_hidden_state[0, 0].detach()
    assert_close(output.outputs.data, first / first.norm())


@pytest.mark.slow
def test_the_head_follows_sleep_and_new_weights(bert, tmp_path):
    other = save_model("bert", tmp_path, SEQUENCE, seed=1, **LABELS)
    with pooling_llm(bert, enable_sleep_mode=True) as llm:
        llm.sleep(2)
        llm.wake_up()
        weights = load_file(other / "model.safetensors")
        head = {"classifier.weight": weights.pop("classifier.weight")}
        llm.load_weights(weights)
        with pytest.raises(RuntimeError, match="lacks the weight task_head"):
            encoded(llm, TEXTS, "classify")
        llm.load_weights(head)
        assert_close(encoded(llm, TEXTS, "classify", LOGITS), logits_of(other, SEQUENCE, TEXTS))


@pytest.mark.slow
def test_an_adapter_may_change_the_backbone_and_not_the_head(bert, tmp_path):
    good = save_adapter(bert, tmp_path / "good", target_modules=["query", "token_type_embeddings"])
    refused = {
        "brings its own classifier": {"target_modules": ["query"], "task_type": "SEQ_CLS"},
        "bert.pooler.dense, and this model has no such": {"target_modules": ["dense"]},
    }
    inputs = transformers.AutoTokenizer.from_pretrained(bert)(
        "tide", "the bell", return_tensors="pt"
    )
    expected = _with_adapter(bert, tmp_path / "good")(**inputs).logits.detach()
    pair = {"prompt": "tide", "text_pair": "the bell"}
    with pooling_llm(bert, enable_lora=True) as llm:
        assert_close(encoded(llm, pair, "classify", LOGITS, lora_request=good), expected)
        for index, (message, options) in enumerate(refused.items()):
            adapter = save_adapter(bert, tmp_path / str(index), **options)
            with pytest.raises(ValueError, match=message):
                llm.classify(pair, lora_request=adapter)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["electra", "camembert"])
def test_another_encoder_is_not_taken_for_its_familys_decoder(tmp_path, family):
    with pytest.raises(ValueError, match=f"{SEQUENCE} cannot run .* it is an encoder"):
        pooling_llm(save_model(family, tmp_path, SEQUENCE))


def test_bad_input_is_refused(classifier, bert, llm, tmp_path):
    headless = shutil.copytree(bert, tmp_path / "headless")
    weights = load_file(bert / "model.safetensors")
    del weights["classifier.bias"]
    save_file(weights, headless / "model.safetensors")
    pair = {"prompt": "a", "text_pair": "b"}
    calls = {
        "no task 'embed', only classify": lambda: classifier.embed("a"),
        "no task 'token_embed'": lambda: classifier.encode("a", pooling_task="token_embed"),
        "pooling_task must be one of 'classify'": lambda: classifier.encode("a"),
        "one label, and this one has 3": lambda: classifier.score("a", "b"),
        "prompt 1: .*second text must be": lambda: classifier.classify(
            [pair, pair | {"text_pair": 1}]
        ),
        "a key of a pair": lambda: classifier.classify(pair | {"prompt_token_ids": [3]}),
        "prompt 0: .*more than max_model_len=100": lambda: classifier.classify([PAIRS[1], pair]),
        "no room for a pair's": lambda: classifier.classify(pair, truncate_prompt_tokens=2),
        "longest_first": lambda: classifier.classify(
            pair, tokenization_kwargs={"truncation": "only_first"}
        ),
        "dimensions is not for": lambda: classifier.classify(
            "a", pooling_params=PoolingParams(dimensions=2)
        ),
        "this call is for 'classify'": lambda: classifier.classify(
            "a", pooling_params=PoolingParams(task="embed")
        ),
        "one PoolingParams for all": lambda: classifier.score("a", "b", pooling_params=[LOGITS]),
        "cannot generate; call embed, classify": lambda: classifier.generate("a"),
        "classify needs LLM": lambda: llm.classify("a"),
        "is a classifier": lambda: pooling_llm(bert, runner="generate"),
        "no task 'token_classify'": lambda: pooling_llm(
            bert, pooler_config={"pooling_type": "ALL"}
        ),
        "lacks the weight task_head": lambda: pooling_llm(headless),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert classifier.classify(pair, use_tqdm=False)[0].finished
