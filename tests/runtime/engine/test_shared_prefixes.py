"""Over random prefix trees, shared-prefix attention changes no token and no logprob.

Each job runs with and without it, in a cache so small that sequences are preempted.
"""

import random
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from stepgraph import compilation_counter
from stepgraph.runtime.scheduler import shared_prefixes, waiting_queue
from tests.checkpoints import VOCAB_SIZE, logprob_errors, reference_logits
from tests.engines import (
    DEVICE,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    run_ahead,
    sampled,
    small_llm,
)
from tests.marks import slow
from tests.runtime.distributed.ranks import TENSORS, torchrun
from tests.runtime.engine.test_batch_invariance import INVARIANT
from tests.runtime.engine.test_random_engines import TOLERANCE, check_choices
from tests.runtime.lora.adapters import error_against_peft
from tests.runtime.speculation import drafters

MAX_MODEL_LEN = 192
CACHE_TOKENS = 224
"""Room for the longest sequence, and for little else."""
FEW_TOKENS = [5, 6, 7, 8]
"""Outputs of only these repeat themselves, so that n-gram drafts are accepted."""
FAMILIES = ["qwen3", "deepseek-v3", "gpt2", "llama-odd", "qwen2-window", "gemma2"]
SAVED = "shared_prefix_saved_tokens"


def share_short_prefixes(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_PREFIX_TOKENS", 1)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES", 1)
    monkeypatch.setattr(shared_prefixes, "TILE_COST", 0)
    monkeypatch.setattr(waiting_queue, "PREFIX_STEP_TOKENS", 32)


@pytest.fixture(autouse=True)
def short_prefixes(monkeypatch):
    share_short_prefixes(monkeypatch)


@dataclass
class Job:
    prompts: list
    params: list
    priorities: list
    loras: list | None = None

    def run(self, llm):
        options = {"priority": self.priorities, "lora_request": self.loras}
        return run(llm, self.prompts, self.params, **options)


def random_job(seed, **fields):
    """Its prompts end at any node of a forest of three levels, and at any place in a block."""
    chance = random.Random(seed)

    def tokens(fewest, most):
        return chance.choices(range(2, VOCAB_SIZE), k=chance.randint(fewest, most))

    level = [tokens(64, 80) for _ in range(chance.randint(1, 2))]
    nodes = list(level)
    for _ in range(2):
        level = [node + tokens(1, 32) for node in level for _ in range(chance.randint(1, 2))]
        nodes += level
    prompts = [chance.choice(nodes) + tokens(0, 16) for _ in range(8)]
    prompts += [tokens(1, 40) for _ in range(2)]
    chance.shuffle(prompts)

    params = []
    for _ in prompts:
        max_tokens = chance.choice([2, 9, 20, 30])
        common = {"logprobs": 2} | fields
        if chance.random() < 0.1:
            common["prompt_logprobs"] = 2
        if chance.random() < 0.4:
            params.append(greedy(max_tokens, **common))
        else:
            n = chance.choice([1, 3, 6])
            params.append(sampled(max_tokens, n=n, top_k=3, seed=chance.randrange(99), **common))
    priorities = [int(chance.random() < 0.2) for _ in prompts]
    return Job([{"prompt_token_ids": prompt} for prompt in prompts], params, priorities)


def engine(folder, drafts=None, steps_in_flight=3, **options):
    options = {"max_model_len": MAX_MODEL_LEN, "max_num_seqs": 12, "block_size": 8} | options
    options.setdefault("num_gpu_blocks_override", CACHE_TOKENS // options["block_size"])
    if drafts:
        return drafters.speculating(folder, drafts, steps_in_flight, **options)
    llm = small_llm(folder, **options)
    run_ahead(llm, steps_in_flight)
    return llm


def roomier_for_windows(family, block_size=8):
    """Each layer of these is a cache group, and the two with a window hold a chunk or more."""
    num_groups = 3 if family in ("qwen2-window", "gemma2") else 1
    num_tokens = CACHE_TOKENS + (num_groups - 1) * 112
    return {"block_size": block_size, "num_gpu_blocks_override": num_tokens // block_size}


def run_both_ways(folder, job, also_counted=(), **options):
    """The outputs with sharing, and those without. `also_counted` names metrics that must rise."""
    with engine(folder, disable_cascade_attn=True, **options) as llm:
        expected = job.run(llm)
        assert metric(llm, SAVED) == 0
    with engine(folder, **options) as llm:
        fill_kv_cache_with_nan(llm)
        outputs = job.run(llm)
        assert 0 < metric(llm, SAVED) < metric(llm, "decode_kv_tokens")
        assert [name for name in ("num_preemptions", *also_counted) if not metric(llm, name)] == []
        assert metric(llm, "kv_cache_usage_perc") == 0
    return outputs, expected


def completions_of(outputs):
    return [completion for output in outputs for completion in output.outputs]


def assert_same(outputs, expected):
    for ours, theirs in zip(completions_of(outputs), completions_of(expected), strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs.logprobs, theirs.logprobs.logprobs, atol=TOLERANCE)


def assert_matches_transformers(folder, job, outputs):
    for params, output in zip(job.params, outputs, strict=True):
        assert logprob_errors(folder, output).max() < TOLERANCE
        prompt = output.prompt_token_ids
        for completion in output.outputs:
            logits = reference_logits(folder, prompt + completion.token_ids[:-1])
            check_choices(logits[len(prompt) - 1 :], prompt, completion.token_ids, params)


def check(folder, job, **options):
    outputs, expected = run_both_ways(folder, job, **options)
    assert_same(outputs, expected)
    assert_matches_transformers(folder, job, outputs)


# The job of seed 16 fits in the cache, and so would not test preemption.
@pytest.mark.parametrize("seed", [x for x in range(25) if x != 16])
@pytest.mark.slow
def test_random_prefix_trees_in_random_engines(checkpoint, seed):
    chance = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    options = roomier_for_windows(family, block_size=chance.choice([1, 3, 4, 8, 16]))
    options["max_num_seqs"] = chance.choice([7, 12, 20])
    options["max_num_batched_tokens"] = chance.choice([20, 33, 64])
    options["steps_in_flight"] = chance.choice([1, 3])
    check(checkpoint(family), random_job(seed), **options)


@pytest.mark.parametrize("family", ["qwen2-window", slow("gemma2")])
def test_full_layers_share_beside_layers_with_a_window(checkpoint, family):
    check(checkpoint(family), random_job(100), **roomier_for_windows(family))


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 13},
        slow({"max_num_batched_tokens": MAX_MODEL_LEN, "enable_chunked_prefill": False}),
        {"enable_prefix_caching": False},
        slow({"compilation_config": 3}),
    ],
    ids=["short chunks", "whole prompts", "samples only", "compiled"],
)
def test_engine_settings(tiny, options):
    check(tiny, random_job(101), **options)


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
@pytest.mark.slow
def test_an_fp8_cache(checkpoint, family):
    """A last bit can round an entry the other way, so the two runs may part at a close call."""
    folder = checkpoint(family)
    outputs, expected = run_both_ways(folder, random_job(102), kv_cache_dtype="fp8")
    pairs = zip(completions_of(outputs), completions_of(expected), strict=True)
    assert np.mean([ours.token_ids == theirs.token_ids for ours, theirs in pairs]) > 0.6

    def mean_error(outputs):
        return np.concatenate([logprob_errors(folder, output) for output in outputs]).mean()

    assert mean_error(outputs) < 1.2 * mean_error(expected)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3", "ngram"),
        slow("qwen3", "draft_model"),
        slow("qwen3", "eagle"),
        slow("deepseek-v3", "ngram"),
    ],
)
def test_drafts(checkpoint, tmp_path, family, method):
    folder = checkpoint(family)
    drafts = {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        drafts |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    else:
        save = drafters.save_eagle if method == "eagle" else drafters.save_relative
        drafts["model"] = save(folder, tmp_path)
    # A random EAGLE head is almost never right.
    counted = "draft_tokens" if method == "eagle" else "accepted_tokens"
    job = random_job(103, allowed_token_ids=FEW_TOKENS)
    check(folder, job, drafts=drafts, also_counted=[f"spec_decode_num_{counted}"])


@pytest.mark.slow
def test_lora_adapters(tiny, adapters):
    """Requests with the same tokens and different adapters must not share."""
    job = random_job(101)
    choices = [adapters["blocks"], adapters["sparse"], None]
    job.loras = [choices[index % 3] for index in range(len(job.prompts))]
    outputs, expected = run_both_ways(tiny, job, enable_lora=True, max_loras=2)
    assert_same(outputs, expected)
    assert max(error_against_peft(tiny, output) for output in outputs) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3"])
def test_tensor_shards(checkpoint, family):
    assert torchrun(2, __name__, str(checkpoint(family))).count("agrees") == 2


def check_as_a_rank(folder):
    share_short_prefixes(pytest.MonkeyPatch())
    devices = [0, 0] if DEVICE == "cuda" else None
    launched = {"distributed_executor_backend": "external_launcher", "devices": devices}
    check(folder, random_job(105), **TENSORS | launched)
    print("agrees", flush=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", INVARIANT), ("mistral", {})],
    ids=["batch invariant", "only windows"],
)
def test_it_stands_aside(checkpoint, capsys, family, options):
    folder = checkpoint(family)
    job = Job(prompts_of(70), [sampled(6, n=4, top_k=3, seed=0, logprobs=2)], [0])
    with engine(folder, **options) as llm:
        assert_matches_transformers(folder, job, job.run(llm))
        assert metric(llm, SAVED) == 0
        llm.explain()
    assert "Shared prefixes" in capsys.readouterr().out


def test_only_rows_with_a_common_prefix_count_as_saved(tiny, capsys):
    with engine(tiny, num_gpu_blocks_override=99) as llm:
        run(llm, prompts_of(70, 70, 40), greedy(6))
        assert metric(llm, "decode_kv_tokens") > 0
        assert metric(llm, SAVED) == 0
        run(llm, prompts_of(70, seed=1), sampled(6, n=4))
        # Each of 5 decode steps reads the 8 full blocks at least once.
        assert 0 < metric(llm, SAVED) <= 5 * 3 * 64
        llm.explain()
    assert "Shared prefixes" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [0, slow(3)])
def test_no_graph_is_captured_as_groups_change(tiny, mode):
    with engine(tiny, compilation_config=mode) as llm:
        llm.warmup()
        with compilation_counter.expect(num_inductor_compiles=0, num_cudagraph_captured=0):
            for seed in range(3):
                saved_before = metric(llm, SAVED)
                job = random_job(seed)
                assert_matches_transformers(tiny, job, job.run(llm))
                assert metric(llm, SAVED) > saved_before
            run(llm, prompts_of(5, 70, 33), greedy())
        assert metric(llm, "num_preemptions") > 0


if __name__ == "__main__":
    check_as_a_rank(sys.argv[1])
