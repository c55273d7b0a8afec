"""Every stage, alone and in pairs, against transformers on the whole vocabulary."""

import itertools

import pytest
import torch

from stepgraph import LogitsProcessor, NoRepeatNGram, SamplingParams
from tests.checkpoints import EOS, VOCAB_SIZE, reference_logits, tokenizer
from tests.engines import (
    complete,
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
from tests.runtime.sampling.reference import processed_logprobs
from tests.statistics import assert_drawn_from

LETTERS = tokenizer().convert_tokens_to_ids(list("qxzj"))
FEATURES = {
    "allowed": {"allowed_token_ids": [*LETTERS, *range(300, 330), VOCAB_SIZE - 1]},
    "bias": {"logit_bias": dict.fromkeys(LETTERS, 7.0) | {300: -2.0, 301: -torch.inf}},
    "min_tokens": {"min_tokens": 4, "stop_token_ids": [LETTERS[3], 305]},
    "repetition": {"repetition_penalty": 1.7},
    "frequency": {"frequency_penalty": 0.6, "presence_penalty": -0.9},
    "bad_words": {"bad_words": ["qx", "zz", "xzq", "the", "o"]},
    "ngram": {"extra_args": {"no_repeat_ngram_size": 2}},
    "temperature": {"temperature": 0.6},
    "min_p": {"min_p": 0.1},
    "top_k": {"top_k": 7},
    "top_p": {"top_p": 0.7},
}


@pytest.fixture(scope="module")
def processing(tiny):
    options = {"logits_processors": [NoRepeatNGram], "logprobs_mode": "processed_logprobs"}
    with small_llm(tiny, max_logprobs=-1, **options) as llm:
        yield llm


def assert_follows_the_rules(folder, output, params):
    prompt, (completion,) = output.prompt_token_ids, output.outputs
    logits = reference_logits(folder, prompt + completion.token_ids)[len(prompt) - 1 :]
    assert completion.finish_reason != "error"
    for index, token in enumerate(completion.token_ids):
        expected = processed_logprobs(logits[index], prompt, completion.token_ids[:index], params)
        ids = torch.tensor(completion.logprobs.token_ids[index]).long()
        got = torch.tensor(completion.logprobs.logprobs[index])
        torch.testing.assert_close(got, expected[ids], atol=2e-3, rtol=0, msg=str(params))
        assert expected[token].isfinite()


def test_each_stage_and_each_pair_in_one_batch(tiny, processing):
    mixes = [a | b for a, b in itertools.combinations_with_replacement(FEATURES.values(), 2)]
    mixes += [{}, {k: v for fields in FEATURES.values() for k, v in fields.items()}]
    params = [sampled(8, seed=seed, logprobs=-1, **fields) for seed, fields in enumerate(mixes)]
    outputs = run(processing, prompts_of(*(3 + i % 40 for i in range(len(mixes)))), params)
    for pair in zip(outputs, params, strict=True):
        assert_follows_the_rules(tiny, *pair)


@pytest.mark.parametrize("fields", [{"top_k": 12}, {"top_p": 0.4}, {"min_p": 0.1}, {}], ids=str)
def test_samples_follow_the_exact_distribution(tiny, llm, fields):
    params = SamplingParams(
        n=1500, seed=0, max_tokens=1, temperature=0.8, detokenize=False, **fields
    )
    (output,) = run(llm, {"prompt_token_ids": [7]}, params)
    expected = processed_logprobs(reference_logits(tiny, [7])[0], [7], [], params).exp()
    assert_drawn_from([token for (token,) in tokens_of([output])], expected)


def test_tied_logits_are_kept_together_at_every_batch_size(processing):
    tied = dict.fromkeys([400, 20, 7], 1e30)  # so large that the logits round away in float32
    params = sampled(30, seed=4, top_k=2, temperature=1e28, logit_bias=tied)
    results = [tokens_of(run(processing, prompts_of(*[5] * size), params)) for size in (1, 8)]
    assert results[1] == results[0] * 8
    assert set(results[0][0]) == set(tied)


def test_one_allowed_id_is_always_sampled_and_thousands_may_be_given(llm):
    assert set(complete(llm, "a", sampled(200, allowed_token_ids=[5])).token_ids) == {5}
    many = list(range(9, 409)) * 5
    assert set(complete(llm, "a", sampled(50, allowed_token_ids=many)).token_ids) <= set(many)


def test_constraints_that_leave_no_token_fail_only_their_request(llm):
    impossible = greedy(3, allowed_token_ids=[5], logit_bias={5: -torch.inf})
    bad, good = run(llm, ["a", "b"], [impossible, greedy(3)])
    assert (bad.outputs[0].finish_reason, good.outputs[0].finish_reason) == ("error", "length")


def test_a_penalized_request_joins_while_steps_are_in_flight(tiny):
    params = sampled(20, seed=2, repetition_penalty=1.5, frequency_penalty=1, top_k=4)
    with small_llm(tiny) as llm:
        alone = complete(llm, "The ferry", params)
        run_ahead(llm)
        stream = llm.stream("The tide", sampled(60, seed=1))
        early = next(stream)
        assert complete(llm, "The ferry", params) == alone
        llm.warmup()
        assert early + "".join(stream) == complete(llm, "The tide", sampled(60, seed=1)).text


def test_completions_are_independent_and_seeded_ones_repeat(llm):
    first, again = (run(llm, prompts_of(40), sampled(n=4, seed=1))[0] for _ in range(2))
    assert first.outputs == again.outputs
    singles = [complete(llm, prompts_of(40), sampled(seed=1 + i)).token_ids for i in range(4)]
    assert tokens_of([first]) == singles
    unseeded = tokens_of(run(llm, ["same"] * 4, sampled()))
    assert len({tuple(tokens) for tokens in singles + unseeded}) == 8


@pytest.mark.parametrize("caching", [True, False])
def test_completions_share_their_prompts_blocks(tiny, caching):
    with small_llm(tiny, num_gpu_blocks_override=12, enable_prefix_caching=caching) as llm:
        stream = llm.generate_unordered([(prompts_of(97)[0], sampled(8, n=4))])
        schedule = engine_of(llm).core.scheduler.schedule
        steps = []
        engine_of(llm).core.scheduler.schedule = lambda: steps.append(schedule()) or steps[-1]
        assert len(list(stream)) == 1
        assert sum(step.num_tokens for step in steps if step) == 96 + 4 * 8
        assert metric(llm, "num_preemptions") == 0


def test_stop_ids_wait_for_min_tokens_and_stay_out_of_the_text(llm):
    q, x = LETTERS[:2]
    fields = {"logit_bias": {EOS: 90, q: 60, x: 30}, "min_tokens": 3, "stop_token_ids": [q]}
    ended = complete(llm, "a", greedy(ignore_eos=False, **fields))
    assert (ended.token_ids, ended.text, ended.stop_reason) == ([x, x, x, EOS], "xxx", None)
    stopped = complete(llm, "a", greedy(**fields | {"logit_bias": {q: 60, x: 30}}))
    assert (stopped.token_ids, stopped.text, stopped.stop_reason) == ([x, x, x, q], "xxx", q)


def test_min_tokens_defers_a_stop_string(llm):
    (newline,) = tokenizer().encode("\n", add_special_tokens=False)
    params = sampled(200, min_tokens=200, stop="\n", logit_bias={newline: 5})
    completion = complete(llm, "a", params)
    assert len(completion.token_ids) == 200
    assert "\n" in completion.text


def test_generation_config_gives_defaults_only_without_params(tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    with small_llm(tiny, generation_config=tmp_path) as llm:
        best = complete(llm, "The tide", greedy(5)).token_ids
        assert complete(llm, "The tide", None).token_ids == best
        assert complete(llm, "The tide", sampled(5, seed=0)).token_ids != best


class Countdown(LogitsProcessor):
    """Keeps its state in Python, which a graph could not replay."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.starts = {}

    def wanted_by(self, params):
        return "start" in (params.extra_args or {})

    def admit(self, slot, params):
        self.starts[slot] = params.extra_args["start"]

    def apply(self, scores, rows):
        for row in rows.active.nonzero()[:, 0].tolist():
            num_outputs = int(rows.lengths[row] - rows.prompt_lengths[row])
            scores[row, self.starts[int(rows.slots[row])] - num_outputs] += 1000


def test_a_processor_may_use_the_host(tiny, llm):
    params = [greedy(4, extra_args={"start": 90}), greedy(4), greedy(4, extra_args={"start": 50})]
    with small_llm(tiny, logits_processors=[Countdown, NoRepeatNGram]) as custom:
        results = tokens_of(run(custom, ["a", "b", "c"], params))
        with pytest.raises(ValueError, match="no_repeat_ngram_size must be"):
            custom.generate("a", greedy(extra_args={"no_repeat_ngram_size": 99}))
    assert results == [[90, 89, 88, 87], complete(llm, "b", greedy(4)).token_ids, [50, 49, 48, 47]]
    with pytest.raises(ValueError, match="a subclass of LogitsProcessor"):
        small_llm(tiny, logits_processors=[len])


def test_too_many_bad_words_are_refused(llm):
    with pytest.raises(ValueError, match="bad_words come to more than 15000 tokens"):
        llm.generate("a", greedy(bad_words=[f"q{n}" for n in range(9000)]))
