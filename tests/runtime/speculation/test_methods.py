"""Every way of drafting leaves the output as it is."""

import pytest
import torch

from stepgraph import compilation_counter
from tests.checkpoints import VOCAB_SIZE, logprob_errors, reference_logits
from tests.engines import (
    complete,
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prepare_requests,
    prompts_of,
    run,
    runtime_calls,
    sampled,
    small_llm,
    tokens_of,
)
from tests.marks import slow
from tests.runtime.speculation.drafters import Repeat, acceptance, speculating
from tests.statistics import assert_drawn_from

METHODS = ["ngram", "suffix", "custom_class", "draft_model", "eagle", "eagle3", "mtp"]
METHODS_WITH_OPTIONS = [slow(x) for x in ("pard", "peagle", "other-vocabulary")]
PROMPTS = prompts_of(5, 90, 16, 1, 130, 33)
FEW = [7, 8, 9]
MIX = [
    greedy(40),
    sampled(30, seed=1, temperature=30),  # mostly noise, on which even a random head agrees
    greedy(25, repetition_penalty=1.3),
    sampled(50, seed=2, allowed_token_ids=FEW[:2], temperature=5),
    sampled(21, seed=3),
    greedy(2),
]


def without_drafts(folder, **arguments):
    with small_llm(folder, **arguments) as llm:
        return tokens_of(run(llm, PROMPTS, MIX))


@pytest.mark.parametrize("method", METHODS + METHODS_WITH_OPTIONS)
def test_greedy_and_seeded_output_is_that_without_drafts_through_preemption(setup, method):
    target, drafting = setup(method)
    with speculating(target, drafting, block_size=4, num_gpu_blocks_override=44) as llm:
        fill_kv_cache_with_nan(llm)
        assert tokens_of(run(llm, PROMPTS, MIX)) == without_drafts(target)
        drafted, accepted = acceptance(llm)
        assert drafted > sum(accepted) > accepted[0] >= accepted[1] >= accepted[2] > 0
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize(
    "method", [x if x in ("ngram", "eagle3") else slow(x) for x in METHODS] + METHODS_WITH_OPTIONS
)
def test_sampled_output_follows_the_targets_distribution(setup, method):
    """Of three tokens jointly, the last two of which a step with a draft gives."""
    target, drafting = setup(method)
    prompt, temperature = [7, 8, 9, 9, 8, 7, 7], 2.0
    params = sampled(
        3, n=300, seed=0, temperature=temperature, allowed_token_ids=FEW, detokenize=False
    )
    with speculating(target, drafting, max_num_seqs=16, max_num_batched_tokens=128) as llm:
        samples = torch.tensor(tokens_of(run(llm, {"prompt_token_ids": prompt}, params)))
        assert acceptance(llm)[0] > 100
    expected = []
    for tokens in torch.cartesian_prod(*[torch.tensor(FEW)] * 3):
        logits = reference_logits(target, prompt + tokens.tolist())[-4:-1, FEW]
        expected.append((logits / temperature).softmax(1)[range(3), tokens - FEW[0]].prod())
    assert_drawn_from((samples - FEW[0]) @ torch.tensor([9, 3, 1]), torch.stack(expected))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("mistral", {"block_size": 4, "max_num_batched_tokens": 30, "num_gpu_blocks_override": 34}),
        slow("gemma2", {"block_size": 4}),
        ("olmo2", {}),
        slow("qwen3", {"attention_backend": "flex"}),
        # On a GPU, verifying drafts takes other kernels, which may round an activation otherwise.
        ("qwen3", {"quantization": "fp8", "quantize_activations": not torch.cuda.is_available()}),
    ],
    ids=str,
)
def test_other_caches_and_models(checkpoint, name, arguments):
    with speculating(
        checkpoint(name), {"model": Repeat, "num_speculative_tokens": 4}, **arguments
    ) as llm:
        assert tokens_of(run(llm, PROMPTS, MIX)) == without_drafts(checkpoint(name), **arguments)
        assert acceptance(llm)[1][1] > 0


def test_a_padding_row_where_a_prompt_just_was(setup, llm):
    params = [greedy(9)] * 3 + [greedy(1)]
    with speculating(*setup("eagle")) as drafting:
        for prompts in (prompts_of(10, 10, 10, 10, seed=seed) for seed in range(2)):
            assert tokens_of(run(drafting, prompts, params)) == tokens_of(run(llm, prompts, params))


def test_a_windowed_target_keeps_its_blocks_for_a_drafting_model(checkpoint, tiny):
    with speculating(checkpoint("mistral"), {"model": tiny}) as llm:
        assert tokens_of(run(llm, PROMPTS, MIX)) == without_drafts(checkpoint("mistral"))
        assert acceptance(llm)[1][2] > 0


def test_suffix_drafts_from_earlier_requests_unless_they_are_salted(tiny):
    first, salted = prompts_of(20, 21)
    params = sampled(41, seed=0, temperature=30)

    def accepted_on_repeating(prompt):
        assert complete(llm, prompt, params)
        before = sum(acceptance(llm)[1])
        assert complete(llm, prompt, params)
        return sum(acceptance(llm)[1]) - before

    with speculating(tiny, {"method": "suffix"}) as llm:
        assert accepted_on_repeating(salted | {"cache_salt": "mine"}) < 3
        assert accepted_on_repeating(first) == 30


def test_a_proposers_bad_id_ends_its_request_and_the_engine_goes_on(tiny, llm, monkeypatch):
    with speculating(tiny, {"model": Repeat}) as drafting:
        with monkeypatch.context() as patch:
            patch.setattr(Repeat, "propose", lambda *_: [VOCAB_SIZE])
            failed, other = run(drafting, PROMPTS[:2], [greedy(20), greedy(1)])
        assert failed.outputs[0].finish_reason == "error"
        assert "an id in what Repeat.propose returns" in failed.outputs[0].stop_reason
        assert other.outputs[0].finish_reason == "length"
        assert tokens_of(run(drafting, PROMPTS, MIX)) == tokens_of(run(llm, PROMPTS, MIX))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "method", ["suffix", "draft_model", "eagle3", "pard", "peagle", "other-vocabulary"]
)
def test_drafting_is_all_graphs_that_warmup_captures(setup, method):
    target, drafting = setup(method)
    expected = without_drafts(target)
    with speculating(target, drafting) as llm:
        llm.warmup()
        with compilation_counter.expect(num_cudagraph_captured=0):
            assert tokens_of(run(llm, PROMPTS, MIX)) == expected

        driver, totals = engine_of(llm).driver, engine_of(llm).core.output_processor.totals
        driver.submit(prepare_requests(llm, prompts_of(5, 9), greedy(240)))
        goal = totals.generation_tokens + 30
        driver.run_until(lambda: totals.generation_tokens >= goal)
        with runtime_calls() as calls:
            driver.run_until(lambda: totals.generation_tokens >= goal + 100)
    graphs_per_step = 2 if method in ("draft_model", "other-vocabulary") else 1
    assert (
        calls.count("cudaGraphLaunch") == graphs_per_step * calls.count("cudaEventSynchronize") > 0
    )
    assert not [x for x in calls if "LaunchKernel" in x or x == "cudaStreamSynchronize"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ngram", "eagle3"])
def test_bfloat16_logprobs_are_as_close_to_transformers_with_drafts_as_without(setup, name):
    (target, drafting), errors = setup(name), []
    for config in (None, drafting | {"back_off": False}):
        options = {"dtype": "bfloat16", "compilation_config": 3, "speculative_config": config}
        with small_llm(target, **options) as llm:
            outputs = run(llm, prompts_of(5, 40, 90), greedy(100, logprobs=3))
        errors.append(torch.cat([logprob_errors(target, x) for x in outputs]).mean())
    assert errors[1] < 1.5 * errors[0]
