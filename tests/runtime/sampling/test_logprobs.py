import copy
import dataclasses
import functools
import json
import operator
import pickle

import numpy as np
import pydantic
import pytest
import torch

from stepgraph.outputs import EmbeddingOutput
from tests.checkpoints import (
    VOCAB_SIZE,
    logprob_errors,
    reference_logits,
    save_checkpoint,
    tokenizer,
)
from tests.engines import complete, greedy, metric, prompts_of, run, run_ahead, sampled, small_llm


def test_each_request_gets_its_own_number_of_logprobs(llm, tiny):
    counts = [-1, 2, None, 0, 40]
    params = [greedy(3, logprobs=count, prompt_logprobs=count) for count in counts]
    outputs = run(llm, prompts_of(70, 9, 4, 30, 20), params)
    for output, size in zip(outputs, [VOCAB_SIZE, 2, None, 1, 40], strict=True):
        completion = output.outputs[0]
        if size is None:
            assert completion.logprobs is completion.cumulative_logprob is None
            assert output.prompt_logprobs is None
        else:
            assert [len(position) for position in completion.logprobs] == [size] * 3
            assert logprob_errors(tiny, output).max() < 1e-3


def test_logprobs_read_like_lists_of_dicts_and_pickle(llm):
    (output,) = run(llm, "The tide went out", sampled(5, seed=0, logprobs=3, prompt_logprobs=1))
    completion = output.outputs[0]
    assert output.prompt_logprobs[0] is None
    assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    assert "".join(position[token].decoded_token for token, position in scored) == output.prompt
    chosen = [x[token] for token, x in zip(completion.token_ids, completion.logprobs, strict=True)]
    assert completion.cumulative_logprob == pytest.approx(sum(x.logprob for x in chosen))
    assert {1, 2, 3} <= {x.rank for x in completion.logprobs[-1].values()}
    assert pickle.loads(pickle.dumps(output)) == output


def mutated(method, *arguments):
    def change(positions):
        return getattr(positions, method)(*arguments), list(positions)

    return change


def added_in_place(positions):
    collected = alias = [None]
    collected += positions
    return alias


def changed_and_pickled(positions):
    positions[1].clear()
    return pickle.loads(pickle.dumps(positions))


LIST_USES = {
    "isinstance": lambda x: isinstance(x, list),
    "add": lambda x: operator.add(x, [None]),
    "add to a list": lambda x: operator.add([None], x),
    "add in place": added_in_place,
    "sum": lambda x: functools.reduce(operator.add, [x, x], []),
    "multiply": lambda x: 2 * x,
    "index": lambda x: (x[-1], x[np.int64(1)]),
    "slice": lambda x: x[:0:-2],
    "reversed": lambda x: list(reversed(x)),
    "unpack": lambda x: (*x,),
    "count": lambda x: (x.count(None), {} in x),
    "repr": repr,
    "numpy": lambda x: np.array(x).tolist(),
    "json": lambda x: json.dumps(x, default=vars),
    "copy": lambda x: (x.copy(), copy.copy(x)),
    "deepcopy": copy.deepcopy,
    "pickle": changed_and_pickled,
    "pop": mutated("pop", 0),
    "insert": mutated("insert", 1, None),
    "reverse": mutated("reverse"),
    "delete": mutated("__delitem__", slice(2)),
}


@pytest.fixture(scope="module")
def pickled_output(shared_llm):
    params = greedy(3, logprobs=2, prompt_logprobs=1)
    return pickle.dumps(run(shared_llm, "The tide went out", params)[0])


@pytest.mark.parametrize("use", LIST_USES)
def test_unread_logprobs_do_what_a_plain_list_does(pickled_output, use):
    unread = pickle.loads(pickled_output).prompt_logprobs
    plain = list(pickle.loads(pickled_output).prompt_logprobs)
    assert LIST_USES[use](unread) == LIST_USES[use](plain)


def test_unread_logprobs_raise_when_a_c_extension_bypasses_their_methods(pickled_output):
    unread = pickle.loads(pickled_output).prompt_logprobs
    stored = pydantic.TypeAdapter(list).validate_python(unread)[1:]
    uses = [bool, dict, len, str, lambda x: x[0], lambda x: x.items(), lambda x: x == {}]
    for use in uses:
        with pytest.raises(TypeError, match=r"give it list\(logprobs\)"):
            use(stored[0])
    assert pydantic.TypeAdapter(list).validate_python(list(unread)) == unread


@pytest.mark.slow
def test_pandas_writes_logprobs_or_fails(pickled_output):
    pandas = pytest.importorskip("pandas")
    unread = pickle.loads(pickled_output).prompt_logprobs
    with pytest.raises((OverflowError, ValueError)):
        pandas.Series([unread]).to_json()
    assert "decoded_token" in pandas.Series([list(unread)]).to_json()


def test_outputs_add_compare_and_become_json(pickled_output):
    first, second, third, output = (pickle.loads(pickled_output) for _ in range(4))
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    joined = first.prompt_logprobs + first.outputs[0].logprobs
    assert [next(iter(position)) for position in joined[1:]] == tokens[1:]
    assert joined[: len(output.prompt_token_ids)] == second.prompt_logprobs
    assert second == third
    third.prompt_logprobs[-1].clear()
    assert second.prompt_logprobs != third.prompt_logprobs

    fields = dataclasses.asdict(output)
    assert type(fields["prompt_logprobs"]) is list
    last = json.loads(json.dumps(fields))["outputs"][0]["logprobs"][-1][str(tokens[-1])]
    assert last["logprob"] == output.outputs[0].logprobs.logprobs[-1, 0]
    assert last["rank"] == 1


def test_an_embedding_compares_and_becomes_json():
    output = EmbeddingOutput(np.array([0.5, -2], np.float32))
    assert pickle.loads(pickle.dumps(output)) == output
    assert json.dumps(dataclasses.asdict(output)) == '{"embedding": [0.5, -2.0]}'


def test_listed_tokens_have_their_true_ranks(llm, tiny):
    listed = [500, 3, 77]
    completion = complete(llm, {"prompt_token_ids": [9]}, greedy(1, logprob_token_ids=listed))
    order = reference_logits(tiny, [9])[0].argsort(descending=True).tolist()
    ranks = {token: x.rank for token, x in completion.logprobs[0].items()}
    assert ranks == {token: 1 + order.index(token) for token in [order[0], *listed]}


@pytest.mark.parametrize("kind", ["logprobs", "logits"])
@pytest.mark.parametrize("stage", ["raw", "processed"])
def test_modes(tiny, stage, kind):
    params = sampled(1, temperature=0.5, top_k=3, logit_bias={8: 20}, logprobs=4, prompt_logprobs=0)
    with small_llm(tiny, logprobs_mode=f"{stage}_{kind}") as llm:
        (output,) = run(llm, {"prompt_token_ids": [9, 4]}, params)
    first, logits = reference_logits(tiny, [9, 4])
    if stage == "processed":
        logits[8] += 20
        logits = logits.masked_fill(logits < logits.topk(3).values[-1], -torch.inf) / 0.5
    if kind == "logprobs":
        first, logits = first.log_softmax(0), logits.log_softmax(0)
    got = output.outputs[0].logprobs.logprobs[0, 1:]
    np.testing.assert_allclose(got, logits.topk(4).values, atol=1e-3)
    assert output.prompt_logprobs[1][4].logprob == pytest.approx(float(first[4]), abs=1e-3)


def test_a_cached_prompt_is_still_scored(llm, tiny):
    run(llm, prompts_of(100), greedy(1))
    (output,) = run(llm, prompts_of(100), sampled(2, n=3, prompt_logprobs=2))
    assert len(output.prompt_logprobs) == 100
    assert logprob_errors(tiny, output).max() < 1e-3


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_num_batched_tokens": 21, "num_gpu_blocks_override": 4},
        {"enable_chunked_prefill": False},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
    ],
    ids=["chunks in a full cache", "whole prompts", "drafts"],
)
def test_max_tokens_0_scores_the_full_context_and_the_token_after_it(tmp_path, arguments):
    folder = save_checkpoint(("gpt2", {"max_position_embeddings": 64}), tmp_path)
    prompts = prompts_of(65, 64, 1, 2, 17, 65)
    scoring = greedy(0, prompt_logprobs=2, logprobs=1, n=2, repetition_penalty=1.2)
    with small_llm(folder, max_model_len=64, **arguments) as llm:
        run_ahead(llm)
        *outputs, beside = run(llm, prompts + prompts_of(9), [scoring] * 6 + [greedy(logprobs=0)])
        assert metric(llm, "generation_tokens") == 12
        assert metric(llm, "kv_cache_usage_perc") == 0
        with pytest.raises(ValueError, match="66 tokens, and max_model_len=64 scores at most 65"):
            run(llm, prompts_of(66), scoring)
    assert logprob_errors(folder, beside).max() < 1e-3
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt["prompt_token_ids"]
        assert output.prompt_token_ids == tokens
        assert len(output.prompt_logprobs) == len(tokens)
        assert [
            (x.index, x.text, x.token_ids, x.logprobs, x.finish_reason) for x in output.outputs
        ] == [(0, "", [], [], "length"), (1, "", [], [], "length")]
        expected = reference_logits(folder, tokens[:64]).log_softmax(-1)
        for position, token in enumerate(tokens[1:]):
            ours = output.prompt_logprobs[position + 1][token].logprob
            assert ours == pytest.approx(float(expected[position, token]), abs=1e-3)


def test_preemption_disturbs_no_seeded_penalized_scored_request(llm, tiny):
    fields = {"repetition_penalty": 1.4, "frequency_penalty": 0.5, "top_p": 0.9, "logprobs": 1}
    params = [sampled(30, seed=seed, prompt_logprobs=seed, **fields) for seed in range(5)]
    prompts = prompts_of(20, 50, 9, 70, 33)
    with small_llm(
        tiny, block_size=4, num_gpu_blocks_override=36, max_num_batched_tokens=8
    ) as tight:
        run_ahead(tight)
        outputs = run(tight, prompts, params)
        assert metric(tight, "num_preemptions") > 0
    for output, undisturbed in zip(outputs, run(llm, prompts, params), strict=True):
        assert output.outputs[0].token_ids == undisturbed.outputs[0].token_ids
        assert logprob_errors(tiny, output).max() < 1e-3


def test_alternatives_inside_a_character_are_decoded_against_the_history(llm):
    *begun, acute = tokenizer().encode("é", add_special_tokens=False)
    grave = tokenizer().encode("è", add_special_tokens=False)[-1]
    params = greedy(1, logit_bias={acute: 99}, logprob_token_ids=[grave])
    (position,) = complete(llm, {"prompt_token_ids": [7, *begun]}, params).logprobs
    assert [x.decoded_token for x in position.values()] == ["é", "è"]
