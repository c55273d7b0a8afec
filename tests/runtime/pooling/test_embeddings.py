import functools
import gc
import json
import shutil
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stepgraph import PoolingParams, compilation_counter
from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.models.loading.sentence_transformers import MODES
from stepgraph.runtime import client
from tests.checkpoints import TEXT, reference_model
from tests.engines import engine_of, metric, prompts_of, small_llm
from tests.marks import slow
from tests.runtime.lora.adapters import _with_adapter, save_adapter
from tests.runtime.multimodal.checkpoints import rewrite, save_embedder
from tests.runtime.pooling.checkpoints import encoded, save_model, save_modules, scores

TEXTS = [TEXT[start : start + n] for start, n in enumerate((1, 40, 0, 170, 9, 300, 80, 2, 25, 60))]
TEXTS[4] = "One </s> two </s></s> three"  # the padding token, which RoBERTa's positions skip


def embedder(folder, **arguments):
    usual = {"runner": "pooling", "max_model_len": None, "max_num_batched_tokens": 128}
    return small_llm(folder, **usual | arguments)


def vectors(llm, prompts=TEXTS, **options):
    outputs = llm.embed(prompts, use_tqdm=False, **{"truncate_prompt_tokens": -1} | options)
    return np.array([output.outputs.embedding for output in outputs])


def expected(folder, texts=TEXTS, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1, **options)


def assert_close(ours, theirs, tolerance=2e-4):
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda family, *x: save_embedder(family, tmp_path_factory.mktemp("e"), *x)
    )


@pytest.fixture(scope="module")
def shared(saved):
    with embedder(saved("bert"), runner="auto") as llm:
        yield llm


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", 0),
        ("xlm-roberta", 0),
        ("distilbert", 0),
        ("qwen3", 0),
        ("olmo2", 0),
        pytest.param("xlm-roberta", 3, marks=pytest.mark.slow),
    ],
)
def test_every_pooling_matches_sentence_transformers(saved, family, mode):
    """A decoder's prompts are cut into chunks."""
    folder, chunk = saved(family, tuple(MODES), False), 128 if "bert" in family else 24
    with embedder(folder, compilation_config=mode, max_num_batched_tokens=chunk) as llm:
        assert llm.max_model_len == 100
        assert_close(vectors(llm, TEXTS * 2), np.tile(expected(folder), (2, 1)))
        assert not metric(llm, "generation_tokens")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_graphs_of_fused_kernels_in_sixteen_bits_stay_close(saved, family):
    captured = compilation_counter.num_cudagraph_captured
    with embedder(saved(family), compilation_config=3, dtype="auto") as llm:
        assert_close(vectors(llm), expected(saved(family)), 5e-3)
    assert compilation_counter.num_cudagraph_captured > captured


def test_steps_hold_no_padding(shared, saved, monkeypatch):
    runner, steps = engine_of(shared).core.runner, []
    prepare = runner.prepare
    monkeypatch.setattr(
        runner,
        "prepare",
        lambda step, **options: steps.append(step.num_tokens) or prepare(step, **options),
    )
    outputs = shared.embed(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
    assert sum(steps) == sum(len(x.prompt_token_ids) for x in outputs) and len(steps) <= 4
    assert_close([x.outputs.data for x in outputs], expected(saved("bert")))


def test_a_call_leaves_no_garbage_for_each_text(shared):
    vectors(shared, TEXTS * 20)
    gc.collect()
    with gc_disabled():
        vectors(shared, TEXTS * 20)
        assert gc.collect() < 200
    assert gc.isenabled()


def test_a_long_call_runs_while_it_is_tokenized(shared, saved, monkeypatch):
    monkeypatch.setattr(client, "_PREPARED_AT_ONCE", 8)
    first = vectors(shared, TEXTS * 3)
    assert_close(first, np.tile(expected(saved("bert")), (3, 1)))
    assert (vectors(shared, TEXTS * 3) == first).all()
    with pytest.raises(ValueError, match=r"prompt 20: .* more than max_model_len"):
        shared.embed(["a"] * 20 + [TEXT] * 20, use_tqdm=False)
    assert not metric(shared, "num_requests_running") + metric(shared, "num_requests_waiting")
    assert not [x for x in threading.enumerate() if x.name.startswith("stepgraph-input")]


@pytest.mark.parametrize("family", ["bert", slow("qwen3")])
def test_a_long_call_that_fails_midway_leaves_nothing_behind(saved, monkeypatch, family):
    monkeypatch.setattr(client, "_PREPARED_AT_ONCE", 8)
    has_output = threading.Event()
    prepared = []
    with embedder(saved(family)) as llm:
        before = vectors(llm)
        prepare = llm.executor.prepare

        def prepare_the_last_late(chunk):
            if chunk[-1].prompt is None:
                has_output.wait(60)
            requests = prepare(chunk)
            prepared.extend(weakref.ref(request.prompt_token_ids) for request in requests)
            return requests

        bar = SimpleNamespace(update=has_output.set, close=lambda: None)
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="prompt 30"):
            patch.setattr(llm.executor, "prepare", prepare_the_last_late)
            llm.embed([*TEXTS * 3, None], truncate_prompt_tokens=-1, use_tqdm=lambda **_: bar)
        assert has_output.is_set() and gc.isenabled()
        assert not metric(llm, "num_requests_running") + metric(llm, "num_requests_waiting")
        assert_close(vectors(llm), before)
        gc.collect()
        assert len(prepared) == 24 and all(tokens() is None for tokens in prepared)


def test_an_interrupted_step_loses_no_vector(shared, saved, monkeypatch):
    """Nothing decodes, so nothing is preempted: only a restart takes a running prompt's slot."""
    engine, whole = engine_of(shared), shared.executor.next_output

    def restarting(finished):
        with engine.driver.exclusive():
            engine.core.recover()
        return whole(finished)

    monkeypatch.setattr(shared.executor, "next_output", restarting)
    assert_close(vectors(shared), expected(saved("bert")))


def test_only_the_last_token_can_do_with_a_cached_prefix(saved):
    for mode, cached in (("lasttoken", 96), ("mean", 0)):
        with embedder(saved("qwen3", mode)) as llm:
            outputs = llm.embed([TEXT] * 2, truncate_prompt_tokens=-1, use_tqdm=False)
        assert outputs[1].num_cached_tokens == cached
        assert_close(outputs[1].outputs.data, expected(saved("qwen3", mode), TEXT))


def test_dimensions_normalizing_and_a_default_prompt(saved, tmp_path):
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    folder = save_embedder("bert", tmp_path, "cls", False, **prompts)
    with embedder(folder) as llm:
        assert_close(vectors(llm), expected(folder))
        short = vectors(llm, pooling_params=PoolingParams(dimensions=9, normalize=True))
    assert_close(short, expected(folder, truncate_dim=9, normalize_embeddings=True))


@pytest.mark.parametrize("family", ["qwen3", slow("bert")])
def test_named_prompts_that_the_pooling_leaves_out(tmp_path, family):
    """The longer prompt spans several of a decoder's chunks."""
    prompts = {"query": "Find: ", "long": TEXT[:120]}
    folder = save_embedder(family, tmp_path, tuple(MODES), False, prompts=prompts)
    rewrite(folder / "1_Pooling/config.json", include_prompt=False)
    texts = [f" and {text}" for text in TEXTS]
    with embedder(folder, max_num_batched_tokens=128 if family == "bert" else 24) as llm:
        for name in (None, *prompts):
            ours = vectors(llm, texts, prompt_name=name)
            assert_close(ours, expected(folder, texts, prompt_name=name))
        with pytest.raises(ValueError, match="prompt_name must be one of 'query', 'document'"):
            llm.embed("a", prompt_name="passage")


def save_with_dense_modules(folder, family, seed=0):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def chain(bare):
        return [
            modules.Transformer(bare),
            modules.Pooling(64, ("cls", "mean")),
            modules.Dense(128, 48),
            modules.Normalize(),
            modules.Dense(48, 20, False, torch.nn.Identity(), use_residual=True),
            modules.Dense(20, 20, activation_function=torch.nn.ReLU(), use_residual=True),
            modules.Normalize(),
        ]

    return save_modules(SentenceTransformer, family, folder, chain, seed)


@pytest.mark.parametrize("family", ["modernbert", slow("gemma3_text")])
def test_dense_modules_are_applied_and_reloaded(tmp_path, family):
    first, second = (save_with_dense_modules(tmp_path / str(x), family, x) for x in (0, 1))
    with embedder(first) as llm:
        assert_close(vectors(llm), expected(first))
        llm.reload_weights(second)
        assert_close(vectors(llm), expected(second))


@pytest.mark.parametrize("family", ["qwen3", slow("bert")])
def test_token_embeddings_and_their_max_sim(saved, family):
    theirs = expected(saved(family), output_value="token_embeddings")
    units = [torch.nn.functional.normalize(x) for x in theirs]
    arguments = {"max_num_batched_tokens": 128 if family == "bert" else 24}
    with embedder(saved(family), pooler_config={"task": "token_embed"}, **arguments) as llm:
        raw = encoded(llm, TEXTS, "token_embed", PoolingParams(use_activation=False))
        assert_close(torch.cat(raw), torch.cat(theirs))
        max_sims = [(units[1] @ document.T).amax(1).sum() for document in units]
        assert_close(scores(llm, TEXTS[1], TEXTS), max_sims)

        # One step has rows of both kinds.
        for index, task in enumerate(["embed", "token_embed", "embed"]):
            llm.llm_engine.add_request(str(index), TEXTS[4], PoolingParams(task=task))
        outputs = {}
        while llm.llm_engine.has_unfinished_requests():
            outputs |= {x.request_id: x.outputs.data for x in llm.llm_engine.step()}
    assert_close(outputs["1"], units[4])
    assert_close(torch.stack([outputs["0"], outputs["2"]]), expected(saved(family), TEXTS[4:5] * 2))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), [("granitemoe", 0), ("granite", 0), ("granite", 3)])
def test_a_scale_for_the_logits_does_not_reach_the_vectors(tmp_path, family, mode):
    folder = save_model(family, tmp_path, "ForCausalLM", logits_scaling=8.0)
    ids = list(range(5, 45))
    hidden = reference_model(folder).base_model(torch.tensor([ids])).last_hidden_state[0]
    with embedder(folder, compilation_config=mode) as llm:
        (ours,) = encoded(llm, ids, "token_embed", PoolingParams(normalize=False))
    assert_close(ours, hidden.detach())


def test_a_plain_decoder_with_and_without_an_adapter(checkpoint, tmp_path):
    folder, prompts = checkpoint("llama"), prompts_of(70, 70)
    adapter = save_adapter(folder, tmp_path, target_modules=["q_proj", "up_proj"])
    with embedder(folder, enable_lora=True) as llm:
        ours = vectors(llm, prompts, lora_request=[None, adapter])
    models = reference_model(folder), _with_adapter(folder, tmp_path)
    for vector, prompt, model in zip(ours, prompts, models, strict=True):
        states = model(torch.tensor([prompt["prompt_token_ids"]]), output_hidden_states=True)
        last = states.hidden_states[-1][0, -1].detach()
        assert_close(vector, last / last.norm())


def test_bad_input_is_refused(shared, saved, llm):
    calls = {
        "prompt 1: .* more than max_model_len=100.*truncate": lambda: shared.embed(["a", TEXT]),
        "truncate_prompt_tokens must be": lambda: shared.embed("a", truncate_prompt_tokens=101),
        "from 1 to 64": lambda: shared.embed("a", pooling_params=PoolingParams(dimensions=65)),
        "the prompt is empty": lambda: shared.embed({"prompt_token_ids": []}),
        "cannot generate; call embed": lambda: shared.generate("a"),
        "embed needs": lambda: llm.embed("a"),
        "is an encoder": lambda: embedder(saved("bert"), runner="generate"),
        "kv_cache_dtype cannot be used": lambda: embedder(saved("bert"), kv_cache_dtype="fp8"),
        "a key of pooler_config": lambda: embedder(saved("bert"), pooler_config={"kind": 1}),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def edited(folder, destination, files):
    """A copy, where each file gets the given fields. None deletes it, and a list replaces it."""
    shutil.copytree(folder, destination)
    for name, fields in files.items():
        path = destination / name
        if fields is None:
            path.unlink()
        elif isinstance(fields, dict) and path.exists():
            rewrite(path, **fields)
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(fields))
    return destination


def modules(transformer="", pooling="1_Pooling", package="sentence_transformers.models"):
    entries = {
        f"{package}.Transformer": transformer,
        "sentence_transformers.models.Pooling": pooling,
    }
    return [{"name": kind[-7:], "type": kind, "path": path} for kind, path in entries.items()]


TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
LAYOUTS = {
    "max_seq_length under an older name": {
        TRANSFORMER: None,
        "sentence_xlm-roberta_config.json": {"max_seq_length": 12, "do_lower_case": False},
    },
    "the first of two files": {
        TRANSFORMER: {"max_seq_length": 30},
        "sentence_roberta_config.json": {"max_seq_length": 12},
    },
    "tokenizer_args before max_seq_length": {
        TRANSFORMER: {
            "max_seq_length": 30,
            "tokenizer_args": {"model_max_length": 12},
            "model_args": {"trust_remote_code": True},
        },
    },
    "a tokenizer without a limit": {"tokenizer_config.json": {"model_max_length": int(1e30)}},
    "a tokenizer that cuts on the left": {"tokenizer_config.json": {"truncation_side": "left"}},
    "do_lower_case": {
        TRANSFORMER: {"do_lower_case": True},
        "tokenizer_config.json": {"sep_token": "[SEP]"},
    },
    "truncate_dim": {MODEL: {"truncate_dim": 20}},
    "a null default prompt": {MODEL: {"prompts": {"query": None}, "default_prompt_name": "query"}},
    "a prompt that the last token need not leave out": {
        MODEL: {"prompts": {"query": "Find: "}, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"pooling_mode": "lasttoken", "include_prompt": False},
    },
    "pooling flags in another folder": {
        "modules.json": modules(pooling="pool"),
        "pool/config.json": {
            "word_embedding_dimension": 64,
            "pooling_mode_mean_tokens": True,
            "pooling_mode_cls_token": True,
            "pooling_mode_max_tokens": False,
        },
    },
    "an encoder that says it is not causal": {"config.json": {"is_causal": False}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_are_read_as_sentence_transformers_reads_them(saved, tmp_path, layout):
    folder = edited(saved("bert"), tmp_path / "edited", LAYOUTS[layout])
    texts = [TEXT * 3, " The Tide [SEP] ΟΔΟΣ "]
    with embedder(folder, max_num_batched_tokens=256) as llm:
        assert_close(vectors(llm, texts), expected(folder, texts))


def test_a_request_overrides_truncate_dim(saved, tmp_path):
    folder = edited(saved("bert"), tmp_path / "edited", LAYOUTS["truncate_dim"])
    with embedder(folder) as llm:
        unit = vectors(llm, pooling_params=PoolingParams(normalize=True))
        longer = vectors(llm, pooling_params=PoolingParams(dimensions=30))
    assert_close(unit, expected(folder, normalize_embeddings=True))
    assert_close(longer, expected(folder, truncate_dim=30, normalize_embeddings=True))


def test_a_pooling_of_ones_own_replaces_the_files(saved, tmp_path):
    folder = edited(saved("bert"), tmp_path / "edited", {"modules.json": []})
    with embedder(folder, pooler_config={"pooling_type": "MEAN"}, max_model_len=100) as llm:
        assert_close(vectors(llm), expected(saved("bert")))


HIDDEN_LAYER = {"text": {"method": "forward", "method_output_name": ["hidden_states", 1]}}
WITH_DENSE = {
    "modules.json": [*modules(), {"type": "sentence_transformers.models.Dense", "path": "2"}]
}
REFUSED = {
    "lists Transformer, Pooling, LSTM": {
        "modules.json": [*modules(), {"type": "sentence_transformers.models.LSTM", "path": "2"}]
    },
    "lacks 2/model.safetensors": WITH_DENSE | {"2/config.json": {"out_features": 8}},
    "activation_function in 2/config.json": WITH_DENSE
    | {"2/config.json": {"out_features": 8, "activation_function": "os.getcwd"}},
    "lists custom_st.Transformer": {"modules.json": modules(package="custom_st")},
    "subfolder 0_Transformer": {"modules.json": modules(transformer="0_Transformer")},
    "inside the checkpoint": {"modules.json": modules(pooling="../1_Pooling")},
    "lacks 1_Pooling/config.json": {"1_Pooling/config.json": None},
    "pooling_mode_attention": {"1_Pooling/config.json": {"pooling_mode_attention": True}},
    "module_input_name": {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}},
    "model_type": {MODEL: {"model_type": "SparseEncoder"}},
    "through a chat template": {TRANSFORMER: {"modality_config": {"message": {}}}},
    "modality_config": {TRANSFORMER: {"modality_config": HIDDEN_LAYER}},
    "transformer_task": {TRANSFORMER: {"transformer_task": "fill-mask"}},
    "processing_kwargs": {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 9}}}},
    "num_hidden_layers": {TRANSFORMER: {"config_args": {"num_hidden_layers": 1}}},
    "add_eos_token": {TRANSFORMER: {"tokenizer_args": {"add_eos_token": True}}},
    "tokenizer_name_or_path": {TRANSFORMER: {"tokenizer_name_or_path": "another"}},
    "position_embedding_type": {"config.json": {"position_embedding_type": "relative_key"}},
    "is_decoder": {"config.json": {"is_decoder": True}},
    "is_causal": {"config.json": {"is_causal": True}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_understood_is_refused(saved, tmp_path, message):
    folder = edited(saved("bert"), tmp_path / "edited", REFUSED[message])
    with pytest.raises(ValueError, match=message):
        embedder(folder)


def test_a_decoder_that_attends_in_both_directions_is_refused(saved, tmp_path):
    folder = edited(
        saved("qwen3", "mean"), tmp_path / "edited", {"config.json": {"is_causal": False}}
    )
    with pytest.raises(ValueError, match="attend in both directions"):
        embedder(folder)
