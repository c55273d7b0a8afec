"""How much a model with recurrent layers computes again, and that the result is right."""

import pytest

from tests.checkpoints import logprob_errors
from tests.engines import (
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    prompts_of,
    run,
    run_ahead,
    sampled,
    small_llm,
)

LONG = {"hf_overrides": {"max_position_embeddings": 2048}, "max_model_len": 2048}


def tokens(count, seed):
    return prompts_of(count, seed=seed)[0]["prompt_token_ids"]


@pytest.fixture
def folder(checkpoint):
    return checkpoint("granite-h-dense")


@pytest.fixture
def llm(folder):
    with small_llm(folder, **LONG, max_num_batched_tokens=1024) as llm:
        run_ahead(llm)
        fill_kv_cache_with_nan(llm)
        yield llm


def answer(llm, folder, *prompts, max_tokens=2):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = run(llm, requests, greedy(max_tokens, logprobs=1))
    assert max(logprob_errors(folder, output).max() for output in outputs) < 2e-3
    return outputs


def cached(llm, folder, *prompts):
    return [output.num_cached_tokens for output in answer(llm, folder, *prompts)]


def test_a_second_turn_starts_near_the_end_of_the_first_answer(llm, folder):
    prompt = tokens(200, 1)
    (first,) = answer(llm, folder, prompt, max_tokens=330)
    assert cached(llm, folder, prompt + first.outputs[0].token_ids + tokens(9, 2)) == [512]
    # A template that drops the answer's reasoning also drops the prompt's last tokens.
    assert cached(llm, folder, prompt[:-10] + tokens(20, 3)) == [128]


@pytest.mark.parametrize(("question", "wanted"), [(9, 1280), (100, 1088), (400, 1152)])
def test_a_second_question_starts_near_the_end_of_the_document(llm, folder, question, wanted):
    document = tokens(1300, 1)
    assert cached(llm, folder, document + tokens(question, 2)) == [0]
    assert cached(llm, folder, document + tokens(20, 3)) == [wanted]
    assert cached(llm, folder, document + tokens(20, 4)) == [1280]


def test_a_snapshot_is_taken_where_prompts_diverge(llm, folder):
    preamble = tokens(200, 1)
    counts = [cached(llm, folder, preamble + tokens(1300, seed))[0] for seed in (2, 3, 4)]
    assert counts == [0, 0, 192]


def test_one_call_computes_its_shared_prefix_once(llm, folder):
    preamble = tokens(600, 1)
    counts = cached(llm, folder, *(preamble + tokens(30, seed) for seed in range(2, 7)))
    assert counts == [0, 576, 576, 576, 576]


def test_samples_fork_from_their_prompts_snapshot(llm, folder):
    scheduler = engine_of(llm).core.scheduler
    schedule, steps = scheduler.schedule, []
    scheduler.schedule = lambda: steps.append(schedule()) or steps[-1]
    (output,) = run(llm, prompts_of(400), sampled(3, n=4, logprobs=1))
    assert logprob_errors(folder, output).max() < 2e-3
    assert [x.cached_tokens for step in steps if step for x in step.admitted] == [0, 384, 384, 384]


def test_snapshots_go_with_their_blocks(folder):
    with small_llm(folder, num_gpu_blocks_override=12) as llm:
        states = engine_of(llm).core.scheduler.states.pool
        prompt = tokens(150, 1)
        assert cached(llm, folder, prompt) + cached(llm, folder, prompt) == [0, 128]
        (first_hash,) = states._hash_to_block
        answer(llm, folder, tokens(180, 2))
        assert states.find(first_hash) is None
        assert cached(llm, folder, prompt) == [0]


def test_a_reset_a_salt_and_the_setting_each_prevent_a_hit(llm, folder):
    prompt = tokens(100, 1)
    answer(llm, folder, prompt)
    (salted,) = run(llm, {"prompt_token_ids": prompt, "cache_salt": "other"}, greedy(1))
    assert salted.num_cached_tokens == 0
    llm.reset_prefix_cache()
    assert not engine_of(llm).core.scheduler.states.pool._hash_to_block
    assert cached(llm, folder, prompt) + cached(llm, folder, prompt) == [0, 64]
    with small_llm(folder, enable_prefix_caching=False) as without:
        assert cached(without, folder, prompt) + cached(without, folder, prompt) == [0, 0]


def test_a_fork_that_waits_for_its_snapshot_lets_other_prompts_start(llm):
    scheduler = engine_of(llm).core.scheduler
    schedule, steps = scheduler.schedule, []
    scheduler.schedule = lambda: steps.append(schedule()) or steps[-1]
    run(llm, prompts_of(300, 301, 302), sampled(2, n=2))
    admitted = [[x.cached_tokens for x in step.admitted] for step in steps if step]
    assert admitted[:2] == [[0, 0, 0], [256, 256, 256]]


def test_a_chat_keeps_its_prefix_while_older_blocks_are_evicted(folder):
    """Each turn computes the blocks past its snapshot again, and the new copies must be cached."""
    with small_llm(folder, **LONG, num_gpu_blocks_override=56, max_num_seqs=4) as llm:
        chat = tokens(130, 0)
        for turn in range(1, 6):
            (output,) = run(llm, {"prompt_token_ids": chat}, greedy(1))
            assert len(chat) - output.num_cached_tokens <= 70 + 16 + 64
            chat = chat + tokens(70, turn)
            run(llm, prompts_of(220, 221, seed=10 + turn), greedy(1))
