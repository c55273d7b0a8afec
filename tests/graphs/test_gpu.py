"""Tests of CUDA graphs, kernels and memory that need a GPU."""

import gc

import pytest
import torch

from stepgraph import LLM, compilation_counter
from tests.checkpoints import TEXT, logprob_errors, reference_logits, reference_model, tokenizer
from tests.engines import (
    ROOT,
    engine_of,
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
from tests.runtime.engine.test_batch_invariance import assert_invariant

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("qwen3-0.6b")
    config = AutoConfig.from_pretrained(ROOT / "bench/shapes/qwen3-0.6b")
    with torch.random.fork_rng(), torch.device("cuda"):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    yield folder
    reference_model.cache_clear()


@pytest.mark.parametrize("eager", [True, False])
def test_full_size_bfloat16_is_as_close_to_float32_as_transformers_is(full_size, eager):
    texts = [TEXT * 3, TEXT * 3 + "And then", "Short", TEXT[40:] * 2, TEXT[90:], TEXT[7:] * 3]
    params = [greedy(90, logprobs=5, prompt_logprobs=1 if i % 2 == 0 else None) for i in range(6)]
    blocks = (len(tokenizer()(TEXT)["input_ids"]) * 9 + 200) // 16
    small = {"max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 160}
    with LLM(full_size, enforce_eager=eager, num_gpu_blocks_override=blocks, **small) as llm:
        outputs = run(llm, texts, params)
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "prefix_cache_hits") > 0
    ours = torch.cat([logprob_errors(full_size, output, device="cuda") for output in outputs])

    tokens = outputs[0].prompt_token_ids + outputs[0].outputs[0].token_ids
    exact, rounded = (
        reference_logits(full_size, tokens, "cuda", dtype).log_softmax(-1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    theirs = (exact - rounded).abs().gather(1, exact.topk(5).indices)
    assert ours.mean() < 1.5 * theirs.mean()
    assert ours.max() < 3 * theirs.max()


def test_full_size_rollouts_are_as_close_to_float32_with_shared_prefixes(full_size):
    """Two levels, and enough rows for the decode kernel's programs of one warp."""
    common, *own = (prompt["prompt_token_ids"] for prompt in prompts_of(500, *range(600, 608)))
    prompts = [{"prompt_token_ids": common + tokens} for tokens in own]
    small = {"max_model_len": 2048, "max_num_seqs": 128, "num_gpu_blocks_override": 1000}
    errors = {}
    for is_off in (False, True):
        with LLM(full_size, disable_cascade_attn=is_off, **small) as llm:
            outputs = run(llm, prompts, sampled(24, n=16, logprobs=3, seed=0))
            saved = metric(llm, "shared_prefix_saved_tokens") / metric(llm, "decode_kv_tokens")
        assert saved == 0 if is_off else saved > 0.8
        errors[is_off] = torch.cat(
            [logprob_errors(full_size, x, device="cuda") for x in outputs[::4]]
        )
    assert errors[False].mean() < 1.2 * errors[True].mean()
    assert errors[False].max() < 2 * errors[True].max()


def test_a_full_size_float8_cache_stays_close_over_long_contexts(full_size):
    small = {"max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 1024}
    with LLM(full_size, kv_cache_dtype="fp8", num_gpu_blocks_override=600, **small) as llm:
        outputs = run(llm, prompts_of(900, 500, 900, 130, 700), greedy(20, logprobs=5))
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
    errors = torch.cat([logprob_errors(full_size, output, device="cuda") for output in outputs])
    assert errors.mean() < 0.1


@pytest.mark.parametrize(
    "params", [greedy(200), sampled(200, top_p=0.9, logprobs=3, repetition_penalty=1.2)]
)
def test_steady_decoding_is_one_graph_a_step_and_waits_only_for_outputs(tiny, params):
    with small_llm(tiny, compilation_config=None) as llm:
        driver = engine_of(llm).driver
        driver.submit(prepare_requests(llm, prompts_of(5, 9, 20), params))

        def steps(count):
            goal = driver.core.output_processor.totals.generation_tokens + 3 * count
            driver.run_until(lambda: driver.core.output_processor.totals.generation_tokens >= goal)

        steps(20)
        with runtime_calls() as calls, compilation_counter.expect(num_cudagraph_captured=0):
            torch.cuda.set_sync_debug_mode("error")
            try:
                steps(100)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert calls.count("cudaGraphLaunch") == calls.count("cudaEventSynchronize") == 100
    assert not [x for x in calls if "LaunchKernel" in x or x in ("cudaMemcpy", "cudaMalloc")]
    assert not calls.count("cudaStreamSynchronize")
    assert calls.count("cudaDeviceSynchronize") <= 2  # the profiler's own


@pytest.mark.parametrize(("rows", "prompt"), [(1, None), (24, None), (24, 100)])
def test_a_thousand_replays_of_a_step_give_the_same_bits(full_size, rows, prompt):
    small = {"max_model_len": 2048, "max_num_seqs": 32, "num_gpu_blocks_override": 2000}
    with LLM(full_size, max_num_batched_tokens=160, **small) as llm:
        driver, state = engine_of(llm).driver, engine_of(llm).core.runner.state
        requests = prepare_requests(llm, prompts_of(*[700, 9, 130, 300] * 6)[:rows], greedy(500))
        driver.submit(requests)
        driver.run_until(lambda: requests[-1].metrics.first_token_time)
        driver.submit(
            prepare_requests(llm, prompts_of(prompt, seed=1) if prompt else [], greedy(500))
        )
        driver.run_steps(1, done=lambda: False)
        with driver.exclusive():
            driver.core.drain()
            # The packet still holds that step. Rewinding the lengths makes a replay repeat it.
            runner = driver.core.runner
            slots, _, counts, contexts = runner.buffers.rows[: rows + bool(prompt)].t().clone()
            sizes = int(counts.sum()), len(slots), not prompt
            keys, results = (
                runner.graphs.policy.keys_for(*sizes, level=0, separate_sampler=False),
                [],
            )
            for _ in range(1000):
                state.computed[slots], state.length[slots] = contexts - counts, contexts
                for key in keys:
                    runner.graphs.find(key)()
                results.append(runner.buffers.logits[: len(slots)].view(torch.int16).sum())
        assert len(set(torch.stack(results).tolist())) == 1


def test_moe_and_mla_repeat_to_the_bit_and_are_all_loaded_by_warmup(checkpoint, monkeypatch):
    from triton import knobs

    options = {"dtype": "bfloat16", "compilation_config": 3, "enable_prefix_caching": False}
    with small_llm(checkpoint("deepseek-v3"), **options) as llm:
        llm.warmup()
        compiled = []
        batch = prompts_of(150, 3, 40, 9, 70), [greedy(n, logprobs=1) for n in (60, 50, 40, 30, 20)]
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"]))
        sums = {tuple(x.outputs[0].cumulative_logprob for x in run(llm, *batch)) for _ in range(20)}
    assert (len(sums), compiled) == (1, [])


def test_closing_returns_all_memory(tiny):
    def use_and_drop():
        llm = small_llm(tiny, compilation_config=None, kv_cache_memory_bytes=2**30)
        run(llm, prompts_of(5, 90), greedy(logprobs=1))
        assert torch.cuda.memory_allocated() > 2**29

    use_and_drop()  # cuBLAS keeps its workspaces
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    use_and_drop()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


def test_two_engines_take_turns_on_one_gpu(tiny, llm):
    prompts = prompts_of(5, 70)
    with small_llm(tiny, compilation_config=None) as other:
        results = [tokens_of(run(engine, prompts, greedy())) for engine in (llm, other) * 2]
    assert results == [results[0]] * 4


def test_the_largest_step_and_a_long_prompt_with_logprobs_stay_in_the_budget(full_size):
    torch.cuda.empty_cache()
    before, share = torch.cuda.memory_reserved(), 0.08
    torch.cuda.reset_peak_memory_stats()
    limits = {"max_model_len": 8200, "max_num_seqs": 64, "gpu_memory_utilization": share}
    with LLM(full_size, skip_tokenizer_init=True, **limits) as llm:
        (output,) = run(llm, prompts_of(8192), greedy(1, prompt_logprobs=5))
        for length in (3, 12, 30):
            run(llm, prompts_of(*[length] * 64), sampled(4, top_k=9, logprobs=20))
    assert len(output.prompt_logprobs) == 8192
    assert torch.cuda.max_memory_reserved() - before < share * torch.cuda.mem_get_info()[1]


def test_a_full_size_invariant_engine_gives_the_same_bits_in_any_batch(full_size):
    options = {"max_model_len": 2048, "max_logprobs": 40, "num_gpu_blocks_override": 900}
    with LLM(full_size, batch_invariant=True, enable_sleep_mode=True, **options) as llm:
        before = run(llm, prompts_of(9), greedy(logprobs=1))[0].outputs
        llm.sleep(), llm.wake_up()
        assert run(llm, prompts_of(9), greedy(logprobs=1))[0].outputs == before
        outputs = assert_invariant(llm, prompts_of(1500, 700, 1, 130, 300, *range(3, 200)), 60)
    assert logprob_errors(full_size, outputs[0], device="cuda").mean() < 0.05
