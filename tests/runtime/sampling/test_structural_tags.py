"""Structural tags, and the options for JSON. <think> and <s> stand in for a tool call's tokens."""

import functools
import json
import random
import re

import jsonschema
import pytest

from tests.checkpoints import BOS, EOS, tokenizer
from tests.engines import complete, metric, run, sampled, small_llm, tokens_of
from tests.runtime.sampling.matchers import accepts, grammar_of, samples
from tests.runtime.sampling.script import Script
from tests.runtime.sampling.test_structured import SCHEMA
from tests.runtime.speculation.drafters import speculating

BOOLEAN = {"type": "boolean"}
CALLS = {
    "structures": [
        {"begin": "<f=harbour>", "schema": SCHEMA, "end": "</f>"},
        {"begin": "<f=open>", "schema": BOOLEAN, "end": "</f>"},
    ],
    "triggers": ["<f="],
}


def node(kind, **fields):
    return {"type": kind, **fields}


def const(value):
    return node("const_string", value=value)


def sequence(*elements):
    return node("sequence", elements=list(elements))


ANY_TEXT = node("any_text")
FLAG = node("json_schema", json_schema=BOOLEAN)


def tag(begin, content=FLAG, end=";"):
    return node("tag", begin=begin, content=content, end=end)


def triggered(trigger, *tags, **fields):
    return node("triggered_tags", triggers=[trigger], tags=list(tags), **fields)


def whole(format):
    return {"type": "structural_tag", "format": format}


def ids_of(text):
    return tokenizer().encode(text, add_special_tokens=False)


def accepts_tokens(grammar, text):
    """With special tokens where `text` spells them. `accepts` spells them in bytes."""
    matcher = grammar.matcher()
    return matcher.consume_tokens(ids_of(text)) and matcher.is_accepting()


LANGUAGES = {
    "adjacent values": (
        sequence(FLAG, FLAG, const(";")),
        ["truefalse;", "true false;"],
        [" truefalse;", "truefalse ;", "true" + " " * 40 + "false;"],
    ),
    "triggers": (
        triggered("<f", tag("<f a>"), tag("<f b>", const("x"), ["!", "\n"]), excludes=["no"]),
        ["", "a <", "<<f a>true; é<f b>x\n<f b>x!.", "<think>a</think><f a>false;"],
        ["<f", "<f c>", "<f a>1;", "<f a>true", "<f b>true;", "a no"],
    ),
    "at_least_one": (
        triggered("<", tag("<a>"), at_least_one=True),
        ["<a>true;", "<a>true; b <a>false; c"],
        ["", "b", "b<a>true;"],
    ),
    "stop_after_first": (
        triggered("<", tag("<a>"), stop_after_first=True),
        ["", "b", "b<a>true;"],
        ["<a>true;b", "<a>true;<a>true;"],
    ),
    "a token": (
        triggered("<think>", tag("<think>\n", end="\n</think>")),
        ["a<think>\ntrue\n</think>b<s><think>\nfalse\n</think>"],
        ["<think>", "a<think>b", "<think>\ntrue\n"],
    ),
    "part of a token": (
        triggered("<th", tag("<think>")),
        ["a<think>true;"],
        ["a<think>b", "a<thb"],
    ),
    "a token and text": (
        triggered("<s>to=", tag("<s>to=a<think>"), excludes=["</think>"]),
        ["<s>", "<s>top<s><s>to=a<think>true;to=", "<s>t<think>"],
        ["<s>to=b", "<s><s>to=", "a</think>"],
    ),
    "text and a token": (
        sequence(tag("<think>", ANY_TEXT, "\n</think>"), FLAG),
        ["<think>a\nb\n\n</think>true", "<think>\n</think>true"],
        ["<think>a</think>true", "<think>a\n</think>b"],
    ),
    "text up to an end": (
        sequence(tag("[", ANY_TEXT, ["]]", "]]!"]), FLAG),
        ["[a]b]]true", "[]]!false"],
        ["[a]]b]]true", "[a"],
    ),
    "triggers in a tag": (
        tag("(", triggered("<f", tag("<f>")), ")"),
        ["()", "(a<f>true;b)"],
        ["(a)b", "(<f)"],
    ),
    "separators": (
        node("tags_with_separator", tags=[tag("a"), tag("a", const("1"))], separator=","),
        ["", "atrue;", "a1;,afalse;"],
        [",", "a1;a1;", "a1;,"],
    ),
    "exactly one": (
        node(
            "tags_with_separator",
            tags=[tag("a")],
            separator="",
            at_least_one=True,
            stop_after_first=True,
        ),
        ["atrue;"],
        ["", "atrue;atrue;"],
    ),
    "repetition": (
        sequence(
            node("optional", content=const("a")),
            node("plus", content=node("or", elements=[const("b"), FLAG])),
            node("star", content=node("optional", content=const("c"))),
        ),
        ["b", "abtruebcc"],
        ["", "aab", "bcb"],
    ),
    "regex": (
        sequence(tag("<", node("regex", pattern="^.*$"), "/>"), node("regex", pattern=r"\d*")),
        ["</>", "<a/b/>12"],
        ["<a\n/>", "<a/>b/>"],
    ),
    "EOS": (triggered("<f", tag("<f>", end="!</s>")), ["a<f>true!"], ["<f>true!a"]),
    "one begin, two schemas": (
        triggered(
            "<",
            tag("<", node("json_schema", json_schema={"const": {"a": 1}}), "a"),
            tag("<", node("json_schema", json_schema={"const": {"b": 1}}), "\nb"),
        ),
        ['<{"a": 1}a', '<{ "b":1 }\nb'],
        ['<{"a": 1}\nb'],
    ),
}


@pytest.mark.parametrize("name", LANGUAGES)
def test_what_a_format_allows(name):
    format, allowed, forbidden = LANGUAGES[name]
    grammar = grammar_of(structural_tag=whole(format))
    assert [text for text in allowed if not accepts_tokens(grammar, text)] == []
    assert [text for text in forbidden if accepts_tokens(grammar, text)] == []


def test_a_special_token_cannot_be_spelled_to_avoid_its_tag():
    grammar = grammar_of(structural_tag=whole(LANGUAGES["a token"][0]))
    matcher = grammar.matcher()
    assert matcher.consume_tokens(ids_of("a<think"))
    assert not matcher.consume_tokens(ids_of(">"))


def test_the_forms_of_a_tag():
    pydantic = pytest.importorskip("pydantic")

    class Structure(pydantic.BaseModel):
        begin: str
        structure_schema: dict = pydantic.Field(alias="schema")
        end: str

    class ResponseFormat(pydantic.BaseModel):
        type: str = "structural_tag"
        structures: list[Structure]
        triggers: list[str]

    defaults = FLAG | {"style": "json", "any_order": False}
    newer = whole(triggered("<f=", {"begin": "<f=open>", "content": defaults, "end": "</f>"}))
    for form in (CALLS, json.dumps(CALLS), ResponseFormat(**CALLS), newer):
        grammar = grammar_of(structural_tag=form)
        assert accepts(grammar, "a<f=open>true</f>")
        assert not accepts(grammar, "a<f=open>1</f>")


def scripted(text, **fields):
    """The random model writes `text` where it may, and closes what it has to make up."""
    bias = dict.fromkeys(ids_of('"'), 4.0) | {EOS: 20.0}
    structure = {"structural_tag": CALLS, "disable_any_whitespace": True}
    defaults = {"seed": 0, "logit_bias": bias, "structured_outputs": structure}
    return sampled(120, **defaults | fields, extra_args={"script": ids_of(text)})


def calls_in(text):
    calls = re.findall(r"<f=(\w+)>(.*?)</f>", text, re.DOTALL)
    assert len(calls) == text.count("<f=")
    for name, value in calls:
        jsonschema.validate(json.loads(value), SCHEMA if name == "harbour" else BOOLEAN)
    return [name for name, _ in calls]


@pytest.fixture(scope="module")
def scripted_llm(tiny):
    with small_llm(tiny, logits_processors=[Script]) as llm:
        yield llm


def test_outputs_obey_with_and_without_drafts(scripted_llm, tiny):
    prompts = ['<f=open>true</f> <f=harbour>{"name": "a", "boats": [1, 2], "open": true}</f>'] * 2
    params = [scripted("So <f=open>true</f> and <f=harbour>"), scripted("<f=open>maybe")]
    outputs = run(scripted_llm, prompts, params)
    assert [calls_in(x.outputs[0].text) for x in outputs] == [["open", "harbour"], ["open"]]
    assert {x.outputs[0].finish_reason for x in outputs} == {"stop"}
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with speculating(tiny, drafting, logits_processors=[Script]) as llm:
        assert tokens_of(run(llm, prompts, params)) == tokens_of(outputs)
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0


def test_a_tag_begins_after_thinking(scripted_llm):
    params = scripted("<f=no</think><f=open>", thinking_token_budget=len(ids_of("<f=no")))
    thinking, answer = complete(scripted_llm, "a<think>", params).text.split("</think>")
    assert (thinking, calls_in(answer)) == ("<f=no", ["open"])
    with pytest.raises(ValueError, match="end the prompt with the start marker"):
        complete(scripted_llm, "a", params)


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        (sequence(tag("", ANY_TEXT, "</think>"), FLAG), "a</think>(true|false)"),
        (tag("<s>", node("any_text", excludes=["</think>"]), "</s>"), "a</think><s>"),
    ],
    ids=["written", "excluded"],
)
def test_a_tag_that_writes_the_end_marker_describes_the_thinking(scripted_llm, format, pattern):
    params = scripted("a</think>", structured_outputs={"structural_tag": whole(format)})
    tokens = complete(scripted_llm, "<think>", params).token_ids
    assert re.fullmatch(pattern + "</s>", tokenizer().decode(tokens))
    assert (BOS in tokens) == ("<s>" in pattern)


LISTED = {"properties": {"a": {"type": "array"}, "b": {"const": {"c": [1, 2]}}}, "type": "object"}


def in_a_tag(schema):
    return {"structural_tag": whole(node("json_schema", json_schema=schema))}


@pytest.mark.parametrize("structure", [{"json": LISTED}, in_a_tag(LISTED)], ids=["json", "tag"])
def test_the_options_are_part_of_a_grammars_key(structure):
    texts = ['{"a": [1, {"x": 2}], "b": {"c": [1, 2]}}', '{"a":[]}', '{ "a": []}', '{"z": 1}']

    def accepted(**options):
        return [bool(accepts(grammar_of(**structure, **options), text)) for text in texts]

    assert accepted() == [True, True, True, True]
    assert accepted(disable_any_whitespace=True) == [True, False, False, True]
    assert accepted(disable_additional_properties=True) == [True, True, True, False]


def test_only_objects_that_list_properties_and_say_no_more_are_closed():
    inner = {"properties": {"x": BOOLEAN}}
    properties = {"closed": inner, "open": inner | {"additionalProperties": True}}
    schema = {"properties": properties | {"properties": {"const": inner}}}
    grammar = grammar_of(json=schema, disable_additional_properties=True)
    assert accepts(grammar, json.dumps({"open": {"y": 1}, "properties": inner}))
    assert not accepts(grammar, '{"closed": {"y": 1}}')


def test_outputs_are_spaced_as_pythons(llm):
    schema = {key: SCHEMA[key] for key in ("type", "properties", "required")}
    options = {"disable_any_whitespace": True, "disable_additional_properties": True}
    params = sampled(100, n=3, seed=0, structured_outputs={"json": schema, **options})
    for completion in run(llm, "a", params)[0].outputs:
        value = json.loads(completion.text)
        jsonschema.validate(value, SCHEMA)
        assert completion.text == json.dumps(value, ensure_ascii=False)


def nested(depth):
    return functools.reduce(lambda x, _: node("optional", content=x), range(depth), FLAG)


BAD_TAGS = [
    ("{", "cannot be used"),
    ("[" * 10**5, "nested too deeply"),
    ([], "a structural tag must be a dict"),
    ({"format": {1}}, "is not JSON"),
    ({}, "needs the field 'format'"),
    ({"type": "json_schema"}, "its type must be"),
    (CALLS | {"format": FLAG}, "no field 'format'"),
    (CALLS | {"structures": []}, "structures is empty"),
    (CALLS | {"structures": [{"begin": "<f=", "end": ""}]}, "needs the field 'schema'"),
    (CALLS | {"triggers": "<f="}, "triggers must be a list"),
    (CALLS | {"triggers": [""]}, "triggers holds an empty string"),
    (CALLS | {"triggers": ["<g="]}, "begin='<f=harbour>' starts with none of the triggers"),
    (CALLS | {"triggers": ["<f="] * 101}, "the limit is 100"),
    (whole(node("dispatch")), "type must be one of .*not 'dispatch'"),
    (whole(FLAG | {"style": "qwen_xml"}), "style='qwen_xml' of json_schema is not supported"),
    (whole(node("any_text", exclude=[])), "no field 'exclude'"),
    (whole(tag(node("token", token=0))), "begin must be a string"),
    (whole(triggered("<", FLAG)), "an entry of tags"),
    (whole(triggered("<", tag("<"), at_least_one="yes")), "at_least_one must be"),
    (whole(const("\ud800")), "lone surrogate"),
    (whole(node("json_schema", json_schema={"type": "boat"})), "Invalid type: boat"),
    (whole(node("json_schema", json_schema={"uniqueItems": True})), "uniqueItems"),
    (whole(tag("a", node("json_schema", json_schema={"enum": []}))), "(?i)unsatisfiable"),
    (whole(node("regex", pattern="(")), "regex"),
    (whole(sequence(ANY_TEXT, FLAG)), "free text must be followed by fixed text"),
    (whole(sequence(node("regex", pattern="a"), ANY_TEXT)), "a regex cannot be followed"),
    (whole(tag("", triggered("f", tag("f")), "</f>")), "can never end free text"),
    (whole(sequence(const("</s>"), FLAG)), "an EOS token where the output cannot end"),
    (whole(nested(100)), "100 levels"),
    (whole(sequence(*[const("a")] * 600)), "follow one another"),
    (whole(node("or", elements=[const("a")] * 10_000)), "more than 10000 formats"),
    (whole(sequence(ANY_TEXT, node("or", elements=[const("a")] * 1001))), "1000 endings"),
    (whole(const("a" * 2**20)), "the limit is 1048576"),
]


@pytest.mark.parametrize(("value", "message"), BAD_TAGS, ids=range(len(BAD_TAGS)))
def test_a_bad_tag_is_refused_on_submission(shared_llm, value, message):
    with pytest.raises(ValueError, match=r"structured_outputs\.structural_tag") as raised:
        run(shared_llm, "a", sampled(structured_outputs={"structural_tag": value}))
    assert re.search(message, str(raised.value), re.DOTALL)


def test_an_option_for_json_is_refused_without_json():
    with pytest.raises(ValueError, match="disable_any_whitespace does not apply to regex"):
        grammar_of(regex="a", disable_any_whitespace=True)


@pytest.mark.slow
def test_tags_at_the_limits():
    chain = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(495)}
    deep = node("json_schema", json_schema={"$defs": chain | {"d495": {}}, "$ref": "#/$defs/d0"})
    longest = grammar_of(structural_tag=whole(sequence(deep, *[const("a")] * 590)))
    assert accepts(longest, "[]" + "a" * 590)
    tools = [{"begin": f"<f={n}>", "schema": SCHEMA, "end": "</f>"} for n in range(1000)]
    widest = grammar_of(structural_tag=CALLS | {"structures": tools})
    assert accepts(widest, 'a<f=999>{"name": "", "boats": [], "open": true}</f>' * 50)


def random_format(chance, depth):
    """A format, and a pattern of Python's `re` for a superset of what it allows."""
    text = "".join(chance.choices(["a", "b", "<", "\n", "<s>", "<think>"], k=chance.randint(0, 2)))
    if depth == 0:
        return chance.choice(
            [
                (const(text), re.escape(text)),
                (FLAG, r"\s*(?:true|false)\s*"),
                (node("regex", pattern="[ab]{0,3}"), "[ab]{0,3}"),
                (tag("", ANY_TEXT, text + "]"), f".*{re.escape(text)}]"),
            ]
        )
    (first, one), (second, other) = (random_format(chance, chance.randrange(depth)) for _ in "12")
    begin = re.escape(text + "#")
    return chance.choice(
        [
            (sequence(first, second), one + other),
            (node("or", elements=[first, second]), f"(?:{one}|{other})"),
            (node("plus", content=first), f"(?:{one})+"),
            (tag(text, first, "]"), f"{re.escape(text)}{one}]"),
            (triggered(text + "#", tag(text + "#", first)), f"(?:(?!{begin}).|{begin}{one};)*"),
        ]
    )


@pytest.mark.slow
def test_random_formats_have_no_dead_end_and_give_only_what_they_describe():
    chance = random.Random(0)
    num_texts = 0
    for _ in range(300):
        format, pattern = random_format(chance, 3)
        try:
            grammar = grammar_of(structural_tag=whole(format))
        except ValueError as error:
            assert re.search("be followed by|can never end", str(error)), format
            continue
        for text in samples(grammar, 4):
            assert re.fullmatch(pattern, text, re.DOTALL), format
            num_texts += 1
    assert num_texts > 500
