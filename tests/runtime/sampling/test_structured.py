import copy
import functools
import json
import re
import shutil

import jsonschema
import llguidance
import numpy as np
import pytest
import tokenizers
import transformers

from stepgraph import SamplingParams, StructuredOutputsParams
from tests.checkpoints import BOS, EOS, TEXT, VOCAB_SIZE, tokenizer
from tests.engines import complete, metric, run, run_ahead, sampled, small_llm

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
    if isinstance(structure.get("json"), dict | str):  # or most tokens would be whitespace
        spaces = tokenizer().convert_tokens_to_ids(list("ĠĊĉč"))
        defaults["logit_bias"] = dict.fromkeys(spaces, -3.0)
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
        ({"choice": ["", "\x7f\n"]}, "|\x7f\n"),
        ({"regex": r"^a+?\/\\/[\w.]$"}, r"a+/\\/[\w.]"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= "tide " ("in" | "out")'}, "tide (in|out)"),
        ({"regex": "<think>[a-c]</s>"}, "<think>[a-c]</s>"),
        ({"json": {"const": "<think>"}}, '"<think>"'),
    ],
    ids=[
        "regex",
        "choice",
        "odd labels",
        "anchors",
        "lark",
        "gbnf",
        "added tokens",
        "added tokens in JSON",
    ],
)
def test_other_constraints(llm, structure, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, constrained(**structure)))


def test_a_complete_grammar_overrules_min_tokens_and_ignore_eos(llm):
    params = constrained({"min_tokens": 64, "ignore_eos": True}, json={"type": "boolean"})
    assert set(texts(llm, params)) <= {"true", "false"}


def test_a_complete_value_ends_even_if_eos_is_not_allowed(llm):
    digits = tokenizer().convert_tokens_to_ids(list("123"))
    whole, stuck = run(
        llm,
        ["a", "b"],
        [constrained({"allowed_token_ids": digits}, regex=x) for x in (r"\d{3}", r"\d-")],
    )
    assert {(len(x.text), x.finish_reason) for x in whole.outputs} == {(3, "stop")}
    assert {x.finish_reason for x in stuck.outputs} == {"error"}


QUOTE, LETTER = tokenizer().convert_tokens_to_ids(['"', "q"])
STOPS = [
    {"stop_token_ids": [LETTER]},
    {"stop_token_ids": [QUOTE], "min_tokens": 30},
    {"stop": ["q", '"']},
    {"stop": "qq", "include_stop_str_in_output": True},
]


@pytest.mark.parametrize("stops", STOPS, ids=str)
def test_a_stop_cannot_end_an_unfinished_value(llm, stops):
    schema = {"type": "string", "minLength": 3, "maxLength": 5}
    (output,) = run(llm, "a", constrained(stops | {"logit_bias": {LETTER: 9}}, json=schema))
    assert any("qq" in completion.text for completion in output.outputs)
    for completion in output.outputs:
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), schema)


@pytest.mark.parametrize(
    ("fields", "pattern", "text", "stop_reason"),
    [
        ({"stop_token_ids": [LETTER]}, "q{2,}", "qq", LETTER),
        ({"stop_token_ids": [LETTER], "min_tokens": 4}, "q{2,}", "qqqq", LETTER),
        ({"stop_token_ids": [BOS], "logit_bias": {BOS: 90, LETTER: 60}}, "q{3,}", "qqq", BOS),
        ({"stop": "qq"}, "q{3,}", "qqq", "qq"),
        (
            {"stop": "he", "logit_bias": {tokenizer().vocab["Ġthe"]: 90}},
            "( the)+ t(he)?",
            " the t",
            "he",
        ),
    ],
    ids=["id", "min_tokens", "special id", "string", "inside a token"],
)
def test_a_stop_ends_a_value_that_is_whole_without_it(llm, fields, pattern, text, stop_reason):
    params = constrained({"logit_bias": {LETTER: 60}} | fields, regex=pattern)
    completion = complete(llm, "a", params)
    assert (completion.text, completion.stop_reason) == (text, stop_reason)
    assert re.fullmatch(pattern, completion.text)


def test_each_eos_id_ends_only_a_whole_value_in_a_tokenizer_larger_than_the_model(tiny, tmp_path):
    larger = copy.deepcopy(tokenizer())
    larger.add_tokens([f"word{n}" for n in range(VOCAB_SIZE + 40 - len(larger))])
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    larger.save_pretrained(tmp_path)
    word = larger.vocab["Ġthe"]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, word]}))
    schema = {"type": "string", "maxLength": 12}
    with small_llm(tmp_path) as llm:
        (output,) = run(llm, "a", constrained({"logit_bias": {word: 90}}, json=schema))
    for completion in output.outputs:
        assert (completion.finish_reason, completion.token_ids[-1]) == ("stop", word)
        jsonschema.validate(json.loads(completion.text), schema)


def test_a_sentencepiece_tokenizer_without_byte_fallback(tiny, tmp_path):
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([TEXT], 200, 1, ["<s>", "</s>", "<unk>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="</s>"
    )
    wrapped.save_pretrained(tmp_path)
    with small_llm(tiny, tokenizer=str(tmp_path)) as llm:
        (output,) = run(llm, "the", constrained(choice=[" the tide", "a net"]))
    assert {completion.text for completion in output.outputs} <= {" the tide", "a net"}


def test_a_choice_of_3000_labels(llm):
    labels = [f"topic {n}" for n in range(3000)]
    assert set(texts(llm, constrained(choice=labels))) <= set(labels)


def test_a_choice_avoids_its_bad_words(llm):
    fields = {"n": 8, "bad_words": ["qxz"]}
    assert set(texts(llm, constrained(fields, choice=["qxz", "a qxz", "no"]))) == {"no"}
    with pytest.raises(ValueError, match="holds one of bad_words"):
        run(llm, "a", constrained(fields, choice=["qxz"]))


def test_whitespace_cannot_go_on_for_ever(llm):
    spaces = dict.fromkeys(tokenizer().encode(" \n", add_special_tokens=False), 100.0)
    schema = {"type": "array", "items": {"type": "null"}, "maxItems": 1}
    for text in texts(llm, constrained({"logit_bias": spaces}, json=schema)):
        assert json.loads(text) in ([], [None])


def test_raw_logprobs_follow_the_mask(llm):
    completion = complete(llm, "a", constrained({"logprobs": 3, "temperature": 9}, regex="[qx]"))
    assert np.exp(completion.logprobs.logprobs[0, 1:3]).sum() == pytest.approx(1)
    assert completion.logprobs.logprobs[0, 3] == -np.inf


def test_mixed_with_unconstrained_requests_through_preemption(llm, tiny):
    params = [constrained({"n": 1, "seed": seed, "top_k": 9}, json=SCHEMA) for seed in range(4)]
    params[1:1] = [sampled(50, seed=7), sampled(9, seed=8, top_k=5)]
    alone = [complete(llm, "Notice:", x) for x in params]
    with small_llm(tiny, block_size=4, num_gpu_blocks_override=26, max_num_seqs=4) as tight:
        run_ahead(tight)
        assert [x.outputs[0] for x in run(tight, ["Notice:"] * 6, params)] == alone
        assert metric(tight, "num_preemptions") > 0


def test_each_grammar_is_built_once_however_requests_cycle(llm, monkeypatch):
    sources = []

    def counted(vocabulary, source, **options):
        sources.append(source)
        return matcher_class(vocabulary, source, **options)

    matcher_class = llguidance.LLMatcher
    counted.grammar_from_regex = matcher_class.grammar_from_regex
    monkeypatch.setattr(llguidance, "LLMatcher", counted)
    params = [constrained({"n": 1}, regex=f"{n % 40}|x") for n in range(240)]
    outputs = run(llm, ["a"] * 240, params)
    assert len(sources) == 40
    assert all(x.outputs[0].text in (str(n % 40), "x") for n, x in enumerate(outputs))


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
