"""The engine's other features on models with recurrent layers, and those that refuse them."""

import io
import itertools
import json
import re

import jsonschema
import pytest
import torch

from stepgraph.cli.main import main
from tests.checkpoints import logprob_errors, reference_model
from tests.engines import (
    engine_of,
    greedy,
    metric,
    prompts_of,
    run,
    run_ahead,
    sampled,
    small_llm,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.assembly.test_request_checker import assert_agree, both, without_weights
from tests.runtime.multimodal.checkpoints import picture, save_vision
from tests.runtime.multimodal.test_prompt_embeddings import error_against_transformers, noise
from tests.runtime.sampling.test_structured import SCHEMA, constrained
from tests.runtime.speculation import drafters
from tests.runtime.speculation.drafters import acceptance, speculating

PROMPTS = prompts_of(90, 5, 30)
WITH_LOGPROBS = greedy(8, logprobs=1)


def largest_error(llm, folder):
    """The first prompt runs twice, the second time from a snapshot."""
    llm.reset_prefix_cache()
    outputs = run(llm, PROMPTS, WITH_LOGPROBS) + run(llm, PROMPTS[0], WITH_LOGPROBS)
    assert outputs[-1].num_cached_tokens == 64
    return max(logprob_errors(folder, output).max() for output in outputs)


def holds_no_state(llm):
    pool = engine_of(llm).core.scheduler.states.pool
    return pool.num_free == pool.num_blocks and metric(llm, "kv_cache_usage_perc") == 0


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("granite-h-dense")


@pytest.fixture(scope="module")
def engine(folder):
    with small_llm(folder, enable_prompt_embeds=True, language_model_only=True) as llm:
        run_ahead(llm)
        yield llm


@pytest.mark.parametrize(
    ("owner", "method", "call"),
    [
        ("scheduler", "schedule", 1),
        ("scheduler", "append_tokens", 5),
        *(("states", x, 1) for x in ("admit", "schedule_prefill", "finish_step", "release")),
    ],
)
def test_after_an_exception_in_a_step_other_requests_go_on(
    engine, folder, monkeypatch, owner, method, call
):
    whole = "".join(engine.stream("The tide", greedy(20)))
    engine.reset_prefix_cache()
    stream = engine.stream("The tide", greedy(20))
    start = next(stream)

    scheduler = engine_of(engine).core.scheduler
    target = scheduler if owner == "scheduler" else scheduler.states
    original = getattr(target, method)
    calls = itertools.count()

    def interrupted(*arguments):
        result = original(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(target, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(engine, PROMPTS, WITH_LOGPROBS)
    assert start + "".join(stream) == whole
    assert holds_no_state(engine)
    outputs = run(engine, PROMPTS, WITH_LOGPROBS)
    assert max(logprob_errors(folder, output).max() for output in outputs) < 2e-3


def test_aborted_requests_give_their_states_back(engine, folder):
    """When the first ends, the second decodes and the third is in its prefill."""
    engine.reset_prefix_cache()
    jobs = zip(prompts_of(3, 9, 240), [greedy(2), greedy(99), greedy(9)], strict=True)
    results = engine.generate_unordered(jobs)
    next(results)
    results.close()
    assert holds_no_state(engine)
    assert largest_error(engine, folder) < 2e-3


def test_prompt_embeddings_have_snapshots_of_their_own(engine, folder):
    rows = [noise(90), noise(90, seed=1), noise(90)]
    outputs = [run(engine, {"prompt_embeds": x}, WITH_LOGPROBS)[0] for x in rows]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 64]
    for given, output in zip(rows, outputs, strict=True):
        assert error_against_transformers(folder, given, output) < 2e-3


@pytest.mark.slow
def test_prompt_embeddings_without_attention(checkpoint):
    folder = checkpoint("mamba")
    with small_llm(folder, enable_prompt_embeds=True) as llm:
        (output,) = run(llm, {"prompt_embeds": noise(90)}, WITH_LOGPROBS)
    assert error_against_transformers(folder, noise(90), output) < 2e-3


def test_explain_shows_the_states(engine):
    engine.explain(text := io.StringIO())
    assert re.search(r"recurrent states +320 \(up to 8 for running", text.getvalue())


@pytest.mark.slow
def test_explain_says_what_blocks_are_for_without_attention(checkpoint):
    with small_llm(checkpoint("mamba")) as llm:
        llm.explain(text := io.StringIO())
    assert "blocks only index the snapshots" in text.getvalue()


@pytest.mark.parametrize(
    ("name", "pooling"), [("qwen3.5", "LAST"), slow("mamba2", "MEAN"), slow("lfm2", "LAST")]
)
@torch.no_grad()
def test_pooling(checkpoint, name, pooling):
    folder = checkpoint(name)
    with small_llm(folder, runner="pooling", pooler_config={"pooling_type": pooling}) as llm:
        outputs = llm.embed(PROMPTS, use_tqdm=False) + llm.embed(PROMPTS[0], use_tqdm=False)
    for output in outputs:
        (hidden,) = reference_model(folder).base_model(torch.tensor([output.prompt_token_ids]))[0]
        pooled = hidden[-1] if pooling == "LAST" else hidden.mean(0)
        ours = torch.tensor(output.outputs.embedding)
        torch.testing.assert_close(ours / ours.norm(), pooled / pooled.norm(), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_flex_backend(checkpoint):
    folder = checkpoint("qwen3.5")
    with small_llm(folder, attention_backend="flex") as llm:
        assert largest_error(llm, folder) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "mamba"])
def test_an_fp8_cache_leaves_the_state_unrounded(checkpoint, name):
    folder = checkpoint(name)
    with small_llm(folder, kv_cache_dtype="fp8") as llm:
        assert {x.dtype for x in engine_of(llm).cache.states.tensors} == {torch.float32}
        assert largest_error(llm, folder) < (2e-3 if name == "mamba" else 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("qwen3.5", "eagle"),
        ("lfm2", "eagle3"),
        ("qwen3.5", "draft_model"),
        ("mamba", "draft_model"),
    ],
)
def test_drafters_with_attention(checkpoint, tiny, tmp_path, name, method):
    folder = checkpoint(name)
    drafter = tiny
    if method == "eagle":
        drafter = drafters.save_eagle(tiny, tmp_path)
    elif method == "eagle3":
        drafter = drafters.save_eagle3(tmp_path)
    with speculating(folder, {"method": method, "model": drafter}) as llm:
        assert largest_error(llm, folder) < 2e-3
        # At this temperature the shared noise decides, so a random drafter is often right.
        outputs = run(llm, PROMPTS, sampled(30, temperature=30, logprobs=1))
        assert acceptance(llm)[1][1] > 0
    assert max(logprob_errors(folder, output).max() for output in outputs) < 2e-3


@pytest.mark.slow
def test_grammars_with_drafts(engine, folder):
    params = constrained(json=SCHEMA)
    prompt = '{"name": "Marta", "boats": [1, 2, 30], "open": true}'
    with speculating(folder, {"method": "ngram", "prompt_lookup_min": 1}) as llm:
        outputs = run(llm, prompt, params)
        assert acceptance(llm)[1][0] > 0
    assert tokens_of(outputs) == tokens_of(run(engine, prompt, params))
    for completion in outputs[0].outputs:
        jsonschema.validate(json.loads(completion.text), SCHEMA)


@pytest.mark.parametrize("name", ["mamba", slow("qwen3.5")])
def test_the_request_checker_agrees_with_the_engine(checkpoint, tmp_path, name):
    fits, too_long_for_cache, too_long = prompts_of(64, 65, 128)
    options = {"max_model_len": 128, "num_gpu_blocks_override": 4}
    with both(checkpoint(name), tmp_path, **options) as (llm, checker):
        assert_agree(llm, checker, None, fits)
        assert_agree(llm, checker, "KV cache", too_long_for_cache)
        assert_agree(llm, checker, "max_model_len", too_long)


def test_a_job_is_checked_without_weights(folder, tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(x) + "\n" for x in prompts_of(9, 300)))
    bare = without_weights(folder, tmp_path / "bare")
    files = ["-i", str(rows), "-o", str(tmp_path / "out.jsonl")]
    assert main(["generate", str(bare), *files, "--check"]) == 1
    assert re.fullmatch(r"line 2: .*max_model_len.*\n", capsys.readouterr().out)


def test_refusals_come_before_any_weight_is_read(folder, tiny, tmp_path):
    bare = without_weights(folder, tmp_path / "bare")
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 2**24},
    }
    drafting = {"method": "draft_model", "model": folder}
    for model, arguments, message in [
        (bare, {"kv_transfer_config": connector}, "a KV connector does not store their state"),
        (bare, {"batch_invariant": True, "compilation_config": 3}, "batch_invariant cannot cover"),
        (bare, {"speculative_config": drafting}, "recurrent layers, which only the target may"),
    ]:
        with pytest.raises(ValueError, match=message):
            small_llm(model, **arguments)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_drafters_that_the_target_has_no_place_for_are_refused(checkpoint, tmp_path, name):
    with pytest.raises(ValueError, match=r"no layer for that .* mtp\.\* weights"):
        small_llm(checkpoint(name), speculative_config={"method": "mtp"})
    if name == "nemotron-h":
        eagle = {"method": "eagle3", "model": drafters.save_eagle3(tmp_path)}
        with pytest.raises(ValueError, match="cannot read the hidden states of NemotronH"):
            small_llm(checkpoint(name), speculative_config=eagle)


@pytest.mark.slow
def test_language_model_only_refuses_images(tmp_path):
    """`engine` shows that it changes nothing on a text model."""
    with small_llm(save_vision("llava", tmp_path), language_model_only=True) as llm:
        prompt = {"prompt": "<image>", "multi_modal_data": {"image": picture()}}
        with pytest.raises(ValueError, match="1 of 'image', and language_model_only is set"):
            run(llm, prompt, greedy(2))
        assert len(run(llm, "The tide", greedy(2))[0].outputs[0].token_ids) == 2
