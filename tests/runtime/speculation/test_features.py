"""The sampler's features and the ways to stop, when a step gives several tokens."""

import json

import jsonschema
import numpy as np
import pytest

from stepgraph import NoRepeatNGram, SamplingParams
from tests.checkpoints import logprob_errors, tokenizer
from tests.engines import (
    complete,
    engine_of,
    greedy,
    metric,
    prompts_of,
    run,
    sampled,
    small_llm,
    tokens_of,
)
from tests.runtime.sampling.test_stages import FEATURES, assert_follows_the_rules
from tests.runtime.sampling.test_structured import SCHEMA, constrained, texts
from tests.runtime.speculation.drafters import acceptance, speculating


@pytest.fixture(scope="module")
def drafting(setup):
    with speculating(*setup("draft_model")) as llm:
        yield llm


@pytest.fixture
def accepts_drafts(drafting):
    before = acceptance(drafting)[1]
    yield
    assert acceptance(drafting)[1][1] > before[1]


def test_each_stage_sees_the_drafts_before_its_position(setup):
    target, config = setup("ngram")
    few = {"allowed_token_ids": FEATURES["allowed"]["allowed_token_ids"][:4], "temperature": 4}
    mixes = [few | fields for name, fields in FEATURES.items() if name != "allowed"]
    params = [sampled(14, seed=seed, logprobs=-1, **fields) for seed, fields in enumerate(mixes)]
    options = {"logits_processors": [NoRepeatNGram], "logprobs_mode": "processed_logprobs"}
    with speculating(target, config, max_logprobs=-1, **options) as llm:
        outputs = run(llm, prompts_of(*range(3, 3 + len(mixes))), params)
        assert acceptance(llm)[1][1] > 0
    for output, given in zip(outputs, params, strict=True):
        assert_follows_the_rules(target, output, given)


@pytest.mark.usefixtures("accepts_drafts")
def test_logprobs_and_prompt_logprobs(drafting, tiny):
    params = [greedy(30, logprobs=3), sampled(25, logprobs=0, prompt_logprobs=2), greedy(9)]
    outputs = run(drafting, prompts_of(5, 90, 7), params)
    assert [len(x.outputs[0].logprobs) for x in outputs[:2]] == [30, 25]
    assert max(logprob_errors(tiny, output).max() for output in outputs[:2]) < 1e-3


@pytest.mark.usefixtures("accepts_drafts")
def test_a_sequence_ends_at_the_very_token_that_stops_it(drafting, llm):
    free = complete(llm, "The tide", sampled(30, seed=5))
    stops = [{"max_tokens": count} for count in range(1, 9)]
    stops += [{"stop_token_ids": [token]} for token in free.token_ids[3:9]]
    stops += [{"stop_token_ids": free.token_ids[5:6], "min_tokens": n} for n in (5, 6)]
    stops += [{"stop": free.text[start : start + 2]} for start in range(4, 20, 3)]
    params = [sampled(**{"max_tokens": 30} | fields, seed=5) for fields in stops]
    ours, plain = (run(x, ["The tide"] * len(params), params) for x in (drafting, llm))
    assert [x.outputs for x in ours] == [x.outputs for x in plain]
    assert "".join(drafting.stream("The tide", sampled(30, seed=5))) == free.text


@pytest.mark.usefixtures("accepts_drafts")
def test_the_end_of_the_context(drafting, llm):
    prompts = prompts_of(255, 254, 253, 252, 251, 230)
    ours, plain = (tokens_of(run(x, prompts, greedy(None))) for x in (drafting, llm))
    assert ours == plain
    assert list(map(len, ours)) == [1, 2, 3, 4, 5, 26]


@pytest.mark.usefixtures("accepts_drafts")
def test_generated_blocks_serve_the_next_turn(drafting, tiny):
    (first,) = run(drafting, prompts_of(10, seed=9), greedy(55))
    whole = first.prompt_token_ids + first.outputs[0].token_ids
    (second,) = run(drafting, {"prompt_token_ids": whole}, greedy(9, logprobs=2))
    assert second.num_cached_tokens == 64
    assert logprob_errors(tiny, second).max() < 1e-3


@pytest.mark.slow
@pytest.mark.usefixtures("accepts_drafts")
def test_a_grammar_gives_the_same_whole_output(drafting, llm):
    for fields in ({"temperature": 0.4}, {"logprobs": 1, "min_tokens": 200}):
        results = texts(drafting, constrained(fields, json=SCHEMA))
        assert results == texts(llm, constrained(fields, json=SCHEMA))
        for text in results:
            jsonschema.validate(json.loads(text), SCHEMA)
    mixed = [
        constrained(regex="[a-z ]{30}"),
        sampled(40, seed=1),
        constrained(choice=["on", "off"]),
        constrained({"stop_token_ids": list(range(66, 92)), "min_tokens": 6}, regex="[a-z]{3,}"),
        constrained(grammar='start: a b\na[stop="e"]: /[a-z ]+/\nb: /[0-9]{8}/'),
    ]
    assert tokens_of(run(drafting, ["a"] * 5, mixed)) == tokens_of(run(llm, ["a"] * 5, mixed))


@pytest.mark.usefixtures("accepts_drafts")
def test_a_thinking_budget(drafting, llm):
    params = [sampled(14, seed=n, thinking_token_budget=n) for n in range(8)]
    ours, plain = (tokens_of(run(x, ["<think>"] * 8, params)) for x in (drafting, llm))
    assert ours == plain
    end = tokenizer().vocab["</think>"]
    assert [tokens.index(end) for tokens in ours] == list(range(8))


def test_a_draft_that_gives_nan_costs_no_token_before_it(checkpoint):
    folder, params = checkpoint("llama"), [sampled(20, seed=0), sampled(20, seed=1)]
    with small_llm(folder) as plain, speculating(folder, {"model": folder}) as drafting:
        tokens = complete(plain, "a", params[0]).token_ids
        for llm in (plain, drafting):
            engine_of(llm).model.embed_tokens.weight[tokens[6]] = np.nan
        ours, theirs = (
            [x.outputs for x in run(llm, ["a"] * 2, params)] for llm in (drafting, plain)
        )
    assert ours == theirs
    assert (ours[0][0].finish_reason, ours[0][0].token_ids) == ("error", tokens[:7])


def test_ctrl_c_among_the_tokens_of_one_step(drafting, llm, monkeypatch):
    outputs, params = (
        engine_of(drafting).core.output_processor,
        SamplingParams(seed=3, max_tokens=30),
    )
    calls, advance = iter(range(99)), outputs.append_tokens

    def interrupted(*arguments):
        advance(*arguments)
        if next(calls) == 6:
            raise KeyboardInterrupt

    stream = drafting.stream("The ferry", params)
    early = next(stream)
    monkeypatch.setattr(outputs, "append_tokens", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(drafting, "a", greedy(50))
    assert early + "".join(stream) == complete(llm, "The ferry", params).text
    assert metric(drafting, "kv_cache_usage_perc") == 0
