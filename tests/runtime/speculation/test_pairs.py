"""Parallel drafts and another vocabulary, each with other features of the engine."""

import pytest

from tests.checkpoints import save_checkpoint
from tests.engines import (
    engine_of,
    fill_kv_cache_with_nan,
    greedy,
    metric,
    prompts_of,
    run,
    sampled,
    small_llm,
    tokens_of,
)
from tests.models.families.test_gpt_oss import FIELDS as GPT_OSS
from tests.runtime.engine.test_shared_prefixes import SAVED, share_short_prefixes
from tests.runtime.sampling.test_structured import SCHEMA, constrained
from tests.runtime.speculation import drafters
from tests.runtime.speculation.drafters import acceptance, speculating
from tests.runtime.speculation.test_learned import assert_logits_match, watch_drafts

pytestmark = pytest.mark.slow
NAMES = ["pard", "peagle", "other-vocabulary"]


def noisy(max_tokens, seed=0, **fields):
    """Mostly noise, on which even a random drafter agrees."""
    return sampled(max_tokens, seed=seed, temperature=30, **fields)


@pytest.fixture(scope="module", params=NAMES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def engine(setup, name):
    target, drafting = setup(name)
    options = {"block_size": 4, "enable_sleep_mode": True}
    with speculating(target, drafting | {"num_speculative_tokens": 4}, **options) as llm:
        fill_kv_cache_with_nan(llm)
        yield llm, watch_drafts(llm)


@pytest.fixture
def drafting(setup, name, engine):
    """Afterwards, some drafts must have been accepted, and all must have had the right logits."""
    llm, seen = engine
    seen.clear()
    before = acceptance(llm)[1]
    yield llm
    assert acceptance(llm)[1][1] > before[1]
    assert_logits_match(seen[:: 1 + len(seen) // 40], *setup(name))


def assert_same_tokens(drafting, plain, prompts, params):
    outputs = run(drafting, prompts, params)
    assert tokens_of(outputs) == tokens_of(run(plain, prompts, params))
    return outputs


def test_the_end_of_the_context(drafting, llm):
    prompts = prompts_of(255, 254, 253, 252, 251, 250, 247, 230)
    outputs = assert_same_tokens(drafting, llm, prompts, noisy(None))
    assert list(map(len, tokens_of(outputs))) == [1, 2, 3, 4, 5, 6, 9, 26]


def test_several_completions_of_a_prompt_in_chunks(drafting, llm):
    assert_same_tokens(drafting, llm, prompts_of(150, 1, seed=1), noisy(15, n=5))


def test_generated_blocks_serve_the_next_turn(drafting, llm):
    """The last tokens of the first turn stand where the drafter has read masks."""
    prompts = prompts_of(*range(5, 13), seed=2)
    for depth in (1, 3):
        engine_of(drafting).core.max_steps_in_flight = depth
        outputs = run(drafting, prompts, noisy(23, seed=depth))
        turns = [[*x.prompt_token_ids, *x.outputs[0].token_ids, 7] for x in outputs]
        seconds = [{"prompt_token_ids": tokens} for tokens in turns]
        for output in assert_same_tokens(drafting, llm, seconds, noisy(7)):
            assert output.num_cached_tokens >= 20


def test_prompts_that_arrive_between_verify_steps(drafting, llm):
    """There are more than slots, and each ends at another time."""
    params = [noisy(4 + 3 * index % 17, seed=index) for index in range(20)]
    assert_same_tokens(drafting, llm, prompts_of(*range(1, 21), seed=3), params)


def test_grammars(drafting, llm):
    hot = {"temperature": 30, "max_tokens": 40}
    params = [constrained(hot, json=SCHEMA), constrained(hot, regex="[a-z ]{30}"), noisy(30)]
    assert_same_tokens(drafting, llm, ["a"] * 3, params)


def test_sleep(drafting, llm):
    run(drafting, prompts_of(20, seed=4), noisy(9))
    drafting.sleep(1)
    drafting.wake_up()
    assert_same_tokens(drafting, llm, prompts_of(20, seed=4), noisy(30))


def test_backing_off_from_drafts_that_fail(setup, name, llm):
    target, config = setup(name)
    with speculating(target, config | {"back_off": True}) as drafting:
        policy = engine_of(drafting).core.scheduler.draft_policy
        policy.costs = [3.0] * len(policy.costs)
        seen = watch_drafts(drafting)
        assert_same_tokens(drafting, llm, prompts_of(9, 30), sampled(200, seed=0, temperature=2))
        assert 8 < metric(drafting, "spec_decode_num_drafts") < 100
    assert_logits_match(seen, target, config)
    assert len(seen[-1][0]) > 60


@pytest.mark.parametrize("name", ["pard", "peagle"])
def test_four_parallel_drafts_are_estimated_below_four_sequential_ones(setup, name):
    target, config = setup(name)
    costs = []
    for is_parallel in (True, False):
        fields = {"back_off": True, "num_speculative_tokens": 4, "parallel_drafting": is_parallel}
        with speculating(target, config | fields) as llm:
            costs.append(engine_of(llm).core.scheduler.draft_policy.costs[0])
    assert costs[0] < costs[1]


@pytest.mark.parametrize("name", ["pard", "peagle"])
def test_rows_that_share_a_prefix(setup, name, llm, monkeypatch):
    share_short_prefixes(monkeypatch)
    (prompt,) = prompts_of(200)
    target, config = setup(name)
    with speculating(target, config) as drafting:
        seen = watch_drafts(drafting)
        assert_same_tokens(drafting, llm, prompt, noisy(14, n=8))
        assert metric(drafting, SAVED) > 0
    assert_logits_match(seen, target, config)


@pytest.mark.parametrize("variant", [("gpt_oss", GPT_OSS), "qwen3.5"], ids=["gpt-oss", "qwen3.5"])
def test_p_eagle_for_windowed_and_recurrent_targets(tmp_path, variant):
    target = save_checkpoint(variant, tmp_path / "target")
    config = {"model": drafters.save_peagle(tmp_path), "parallel_drafting": True}
    with speculating(target, config) as drafting, small_llm(target) as plain:
        (first,) = assert_same_tokens(drafting, plain, prompts_of(20), noisy(150))
        second = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}
        assert_same_tokens(drafting, plain, [second, *prompts_of(3)], [noisy(20), greedy(20)])
        assert acceptance(drafting)[1][2] > 0


def test_a_parallel_drafter_can_draft_in_turn(setup, llm):
    target, config = setup("peagle")
    with speculating(target, config | {"parallel_drafting": False}) as drafting:
        assert_same_tokens(drafting, llm, prompts_of(9), noisy(20))
        assert acceptance(drafting)[1][2] > 0
        assert not engine_of(drafting).plan.limits.parallel_drafting


@pytest.mark.parametrize("name", ["pard", "peagle", "peagle-speculators", "draft_model", "eagle3"])
def test_the_checkpoint_says_whether_drafts_are_parallel(setup, name, capsys):
    target, config = setup(name)
    with speculating(target, {"model": config["model"]}) as drafting:
        seen = watch_drafts(drafting)
        run(drafting, prompts_of(9), noisy(8))
        drafting.explain()
    assert_logits_match(seen, target, config)
    is_parallel = config.get("parallel_drafting", False)
    assert f"parallel_drafting {is_parallel}" in " ".join(capsys.readouterr().out.split())
