import functools
import json
import re

import jsonschema
import numpy as np
import pytest

from stepgraph import SamplingParams, StructuredOutputsParams
from tests.checkpoints import EOS, tokenizer
from tests.engines import complete, metric, run, sampled, small_llm

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "boats": {"type": "array", "items": {"enum": [1, 2, 30]}, "maxItems": 3},
        "open": {"type": "boolean"},
    },
    "required": ["name", "boats", "open"],
    "additionalProperties": False,
}


def constrained(fields=(), **structure):
    defaults = {"seed": 0, "n": 3, "max_tokens": 240}
    structure = StructuredOutputsParams(**structure)
    return SamplingParams(**defaults | dict(fields), structured_outputs=structure)


def texts(llm, params):
    (output,) = run(llm, "Notice:", params)
    assert {(x.finish_reason, x.token_ids[-1]) for x in output.outputs} == {("stop", EOS)}
    return [completion.text for completion in output.outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["dict", "text"])
def test_a_schema(llm, schema):
    for text in texts(llm, constrained(json=schema)):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_pydantic_class(llm):
    pydantic = pytest.importorskip("pydantic")

    class Berth(pydantic.BaseModel, extra="forbid"):
        number: int = pydantic.Field(ge=3, le=7)

    for text in texts(llm, constrained(json=Berth)):
        assert 3 <= Berth.model_validate_json(text).number <= 7


def test_any_json_object(llm):
    closers = dict.fromkeys(tokenizer().convert_tokens_to_ids(['"', "}", "]", "1"]), 6.0)
    for text in texts(llm, constrained({"logit_bias": closers}, json_object=True)):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[a-c]{2}/\d{3}"}, r"[a-c]{2}/\d{3}"),
        ({"choice": ["yes", 'a "b" | c', "🌊"]}, r'yes|a "b" \| c|🌊'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "tide " ("in" | "out")'}, "tide (in|out)"),
        ({"regex": "<think>[a-c]</s>"}, "<think>[a-c]</s>"),
        ({"json": {"const": "<think>"}}, '"<think>"'),
    ],
    ids=["regex", "choice", "lark", "gbnf", "added tokens", "added tokens in JSON"],
)
def test_other_constraints(llm, structure, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, constrained(**structure)))


def test_a_complete_grammar_overrules_min_tokens_and_ignore_eos(llm):
    params = constrained({"min_tokens": 64, "ignore_eos": True}, json={"type": "boolean"})
    assert set(texts(llm, params)) <= {"true", "false"}


def test_whitespace_cannot_go_on_for_ever(llm):
    spaces = dict.fromkeys(tokenizer().encode(" \n", add_special_tokens=False), 100.0)
    schema = {"type": "array", "items": {"type": "null"}, "maxItems": 1}
    for text in texts(llm, constrained({"logit_bias": spaces}, json=schema)):
        assert json.loads(text) in ([], [None])


def test_raw_logprobs_follow_the_mask(llm):
    completion = complete(llm, "a", constrained({"logprobs": 3, "temperature": 9}, regex="[qx]"))
    assert np.exp(completion.logprobs.logprobs[0, 1:3]).sum() == pytest.approx(1)
    assert completion.logprobs.logprobs[0, 3] == -np.inf


def test_mixed_with_free_requests_through_preemption(llm, tiny):
    params = [constrained({"n": 1, "seed": seed, "top_k": 9}, json=SCHEMA) for seed in range(4)]
    params[1:1] = [sampled(90, seed=7), sampled(9, seed=8, top_k=5)]
    alone = [complete(llm, "Notice:", x) for x in params]
    with small_llm(tiny, block_size=4, num_gpu_blocks_override=40, max_num_seqs=4) as tight:
        tight._parts.engine.depth = 3
        assert [x.outputs[0] for x in run(tight, ["Notice:"] * 6, params)] == alone
        assert metric(tight, "num_preemptions") > 0


def test_a_grammar_is_compiled_once(llm):
    first, second = llm._requests(["a", "b"], [constrained(json=SCHEMA) for _ in range(2)])
    assert first.prepared
    assert first.prepared == second.prepared


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ({"json": {"type": "boat"}}, "Invalid type: boat"),
        ({"json": "{"}, "json cannot be used"),
        ({"json": [1]}, "a JSON object"),
        ({"json": {"const": {1}}}, "not a JSON schema"),
        ({"json": {"$ref": "#"}}, "no text satisfies it"),
        ({"json": {"enum": ["x" * 2**20]}}, "the limit is 1048576"),
        ({"json": functools.reduce(lambda x, _: {"items": x}, range(200), {})}, "100 levels"),
        ({"json": "[" * 10**5}, "json cannot be used"),
        ({"regex": "("}, "regex cannot be used"),
        ({"regex": "(" * 10**5}, "regex cannot be used"),
        ({"choice": []}, "choice is empty"),
        ({"grammar": "start: missing"}, "grammar cannot be used"),
        ({"grammar": "start: " + "(" * 10**5}, "grammar cannot be used"),
    ],
    ids=range(13),
)
def test_a_bad_constraint_is_refused_on_submission(llm, structure, message):
    before = metric(llm, "prompt_tokens")
    with pytest.raises(ValueError, match=message):
        run(llm, ["a", "b"], [sampled(), constrained(**structure)])
    assert metric(llm, "prompt_tokens") == before
