import functools
import gc
import json
import shutil

import numpy as np
import pytest
import torch

from stepgraph import LLM, PoolingParams
from stepgraph.interrupts import no_collection
from stepgraph.models.embedding_recipe import MODES
from tests.checkpoints import TEXT, reference_model
from tests.engines import DEVICE, metric, prompts_of, small_llm
from tests.media.checkpoints import rewrite, save_embedder
from tests.training.adapters import _with_adapter, save_adapter

TEXTS = [TEXT[start : start + n] for start, n in enumerate((1, 40, 0, 170, 9, 300, 80, 2, 25, 60))]
TEXTS = [text.strip() for text in TEXTS]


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
    [("bert", 3), ("xlm-roberta", 0), ("distilbert", 0), ("qwen3", 0), ("olmo2", 0)],
)
def test_every_pooling_matches_sentence_transformers(saved, family, mode):
    """A decoder's prompts are cut into chunks."""
    folder, chunk = saved(family, tuple(MODES), False), 128 if "bert" in family else 24
    with embedder(folder, compilation_config=mode, max_num_batched_tokens=chunk) as llm:
        assert llm.max_model_len == 100
        assert_close(vectors(llm, TEXTS * 2), np.tile(expected(folder), (2, 1)))
        assert DEVICE == "cpu" or llm._parts.engine.runner.graphs.recordings
        assert not metric(llm, "generation_tokens")


@pytest.mark.gpu
def test_fused_kernels_in_sixteen_bits_stay_close(saved):
    with embedder(saved("bert"), compilation_config=3, dtype="auto") as llm:
        assert_close(vectors(llm), expected(saved("bert")), 5e-3)


def test_steps_hold_no_padding(shared, saved, monkeypatch):
    runner, steps = shared._parts.engine.runner, []
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda *x: steps.append(x[0].num_tokens) or launch(*x))
    outputs = shared.embed(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
    assert sum(steps) == sum(len(x.prompt_token_ids) for x in outputs) and len(steps) <= 4
    assert_close([x.outputs.data for x in outputs], expected(saved("bert")))


def test_a_call_leaves_no_garbage_for_each_text(shared):
    vectors(shared, TEXTS * 20)
    gc.collect()
    with no_collection():
        vectors(shared, TEXTS * 20)
        assert gc.collect() < 200
    assert gc.isenabled()


def test_an_interrupted_step_loses_no_vector(shared, saved, monkeypatch):
    """Nothing decodes, so nothing is preempted: only a restart takes a running prompt's slot."""
    engine, whole = shared._parts.engine, shared._executor.next_output

    def restarting(finished):
        with engine.exclusive():
            engine._recover()
        return whole(finished)

    monkeypatch.setattr(shared._executor, "next_output", restarting)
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


def test_older_files_and_a_pooling_of_ones_own(saved, tmp_path):
    folder = shutil.copytree(saved("bert"), tmp_path / "older")
    flags = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags | {MODES["cls"]: True}))
    with embedder(folder) as llm:
        assert_close(vectors(llm), expected(folder))
    with embedder(folder, pooler_config={"pooling_type": "MEAN"}, max_model_len=100) as llm:
        assert_close(vectors(llm), expected(saved("bert")))


def test_bad_input_is_refused(shared, saved, llm, tmp_path):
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
    folder = shutil.copytree(saved("qwen3", "mean"), tmp_path / "other")
    modules = json.loads((folder / "modules.json").read_text())
    rewrite(folder / "sentence_bert_config.json", modality_config={"message": {}})
    with pytest.raises(ValueError, match="through a chat template"):
        embedder(folder)
    (folder / "modules.json").write_text(json.dumps([*modules[:2], {"type": "models.Dense"}]))
    with pytest.raises(ValueError, match="lists Transformer, Pooling, Dense"):
        embedder(folder)
    rewrite(folder / "config.json", is_causal=False)
    with pytest.raises(ValueError, match="attend in both directions"):
        embedder(folder)


@pytest.mark.network
def test_real_weights_match_sentence_transformers():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, TEXT * 5, "Ünï 日本 🙂"]
    with LLM(name, runner="pooling", dtype="float32", enforce_eager=True) as llm:
        assert_close(vectors(llm, texts), expected(name, texts), 1e-5)
