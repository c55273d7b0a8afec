"""Thinking budgets, and grammars after thinking. The `tokenizers` library reads the text."""

import json

import jsonschema
import pytest
import tokenizers
import transformers

from stepgraph import ReasoningConfig
from tests.checkpoints import BOS, EOS, TEXT, tokenizer
from tests.engines import complete, metric, run, sampled, small_llm, tokens_of
from tests.runtime.sampling.script import Script
from tests.runtime.speculation.drafters import acceptance, speculating

YES_OR_NO = {"choice": ["yes", "no"]}


@pytest.fixture(scope="module")
def bpe():
    """A tokenizer that has no tokens for the markers, and joins their ends to other text."""
    trained = tokenizers.ByteLevelBPETokenizer()
    text = TEXT + " <think> a.</think>! <think>" * 50
    trained.train_from_iterator([text], 400, 1, False, ["<s>", "</s>"])
    assert {"Ġ<", ".</", ">!"} <= trained.get_vocab().keys()
    return trained


@pytest.fixture(scope="module")
def options(bpe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe")
    serialized = tokenizers.Tokenizer.from_str(bpe.to_str())
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=serialized, eos_token="</s>")
    wrapped.save_pretrained(folder)
    return {
        "tokenizer": str(folder),
        "reasoning_config": ReasoningConfig(),
        "logits_processors": [Script],
    }


@pytest.fixture(scope="module")
def thinking_llm(tiny, options):
    with small_llm(tiny, **options) as llm:
        yield llm


def scripted(bpe, *texts, max_tokens=30, **fields):
    """Each text is tokenized alone."""
    script = [token for text in texts for token in bpe.encode(text).ids]
    return sampled(max_tokens, **{"seed": 0} | fields, extra_args={"script": script})


@pytest.mark.parametrize("prompt", ["Q <think>", "<think>", "a</think> Q\n<think>"])
def test_a_budget_closes_a_marker_of_several_tokens(thinking_llm, bpe, prompt):
    completion = complete(thinking_llm, prompt, scripted(bpe, *"q" * 30, thinking_token_budget=2))
    assert bpe.decode(completion.token_ids).rstrip("q") == "qq</think>"


@pytest.mark.parametrize(
    ("prompt", "texts", "budget", "expected"),
    [
        ("Q", ["x <think>"], 3, "x <think>qqq</think>"),
        ("Q", list("<think>"), 0, "<think></think>"),
        ("Q <thi", ["nk>"], 1, "nk>q</think>"),
        ("Q <think>", ["a.</think>!"], 9, "a.</think>!"),
        ("Q <think>", list("</think>"), 9, "</think>"),
        ("Q <think>", ["a.</think>! <think>"], 9, "a.</think>! <think>qqqqqqqqq</think>"),
        ("Q <think>xz", [], 3, "q</think>"),
        ("Q <think> a.</think>!", [], 0, ""),
        ("What is <think>?</s>", [], 0, ""),
    ],
    ids=[
        "opened",
        "opened by letters",
        "opened across the prompt's end",
        "closed",
        "closed by letters",
        "reopened",
        "counted from the prompt",
        "closed in the prompt",
        "mentioned in an earlier turn",
    ],
)
def test_markers_count_in_any_tokens(thinking_llm, bpe, prompt, texts, budget, expected):
    params = scripted(bpe, *texts, *"q" * 30, thinking_token_budget=budget)
    assert bpe.decode(complete(thinking_llm, prompt, params).token_ids).rstrip("q") == expected


def test_the_end_marker_is_forced_once_over_other_constraints(llm):
    params = sampled(12, thinking_token_budget=5, allowed_token_ids=[300, 301], top_k=1)
    thought, plain = tokens_of(run(llm, ["so <think>jj", "so"], params))
    assert thought[3] == tokenizer().vocab["</think>"]
    assert {*thought[:3], *thought[4:], *plain} <= {300, 301}


def test_a_marker_that_has_a_token_counts_when_it_is_spelled_out(llm):
    prompt = {"prompt_token_ids": tokenizer().convert_tokens_to_ids(list("<think>"))}
    assert complete(llm, prompt, sampled(1, thinking_token_budget=0)).text == "</think>"


def test_a_phrase_may_lead_up_to_the_end_marker(tiny, bpe, options):
    config = ReasoningConfig(reasoning_end_str=" Time is up.</think>")
    with small_llm(tiny, **options | {"reasoning_config": config}) as llm:
        for texts, expected in [("q", "qqqqqq Time is up.</think>"), ("</think>", "</think>")]:
            params = scripted(bpe, texts, *"q" * 30, thinking_token_budget=6)
            assert complete(llm, "<think>", params).text.rstrip("q") == expected


@pytest.mark.parametrize("budget", [None, 4])
def test_a_grammar_begins_after_the_end_marker(llm, budget):
    end = tokenizer().vocab["</think>"]
    params = sampled(
        80,
        n=4,
        seed=0,
        ignore_eos=False,
        logit_bias={EOS: 90, BOS: 90, end: -90 if budget else 5},
        stop_token_ids=[BOS],
        stop="e",
        thinking_token_budget=budget,
        structured_outputs=YES_OR_NO,
    )
    (output,) = run(llm, "Q <think>\n", params)
    for completion in output.outputs:
        assert completion.text.split("</think>")[1] in ("yes", "no")
        assert completion.finish_reason == "stop"
    lengths = {completion.token_ids.index(end) for completion in output.outputs}
    assert lengths == {3} if budget else max(lengths) > 0


@pytest.mark.parametrize("prompt", ["Q", "<think></think>", "What is <think>?</s>"])
def test_without_open_thinking_a_grammar_holds_at_once_and_a_budget_leaves_it_alone(llm, prompt):
    pattern = {"regex": "<think>abc"}
    params = sampled(30, seed=0, thinking_token_budget=1, structured_outputs=pattern)
    assert complete(llm, prompt, params).text == "<think>abc"


@pytest.mark.parametrize(
    "structure",
    [
        {"grammar": 'start: "so" </think> "yes"'},
        {"grammar": f'root ::= "so" <[{tokenizer().vocab["</think>"]}]> "yes"'},
        {"regex": r"so<\/think>yes"},
    ],
    ids=["token", "token id", "escaped"],
)
def test_a_grammar_may_write_the_end_marker_itself(llm, structure):
    params = sampled(20, structured_outputs=structure)
    assert complete(llm, "<think>", params).text == "so</think>yes"
    with pytest.raises(ValueError, match="writes '</think>' itself"):
        run(llm, "<think>", sampled(structured_outputs=structure, thinking_token_budget=1))


def test_no_token_runs_past_the_end_marker_into_the_answer(thinking_llm, bpe):
    params = scripted(bpe, "a.</think>!", structured_outputs=YES_OR_NO, thinking_token_budget=9)
    assert params.extra_args["script"][-1] == bpe.token_to_id(">!")
    text = complete(thinking_llm, "Q <think>", params).text
    assert text.startswith("a.</think")
    assert text.split("</think>")[1] in ("yes", "no")


def test_thinking_and_grammars_through_drafts_and_preemption(tiny, thinking_llm, bpe, options):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    structure = {"json": schema | {"x-guidance": {"whitespace_pattern": " "}}}
    fields = {"n": 2, "max_tokens": 60, "structured_outputs": structure}
    params = [sampled(seed=n, thinking_token_budget=n, **fields) for n in (0, 3, 5, 6)]
    params += [scripted(bpe, "a" * n, *"</think>", **fields) for n in range(3)]
    params.append(scripted(bpe, "x <think>", thinking_token_budget=2))
    prompts = ["Q <think>"] * 7 + ["Q"]
    plain = run(thinking_llm, prompts, params)
    tight = {"block_size": 4, "num_gpu_blocks_override": 24}
    with speculating(tiny, {"model": tiny}, **options, **tight) as llm:
        assert tokens_of(run(llm, prompts, params)) == tokens_of(plain)
        assert metric(llm, "num_preemptions") > 0
        assert acceptance(llm)[1][1] > 0
    for output in plain[:-1]:
        for completion in output.outputs:
            jsonschema.validate(json.loads(completion.text.split("</think>")[1]), schema)


@pytest.mark.parametrize(
    ("start", "end", "message"), [("a", "a", "two different"), ("a", "q" * 65, "1 to 64 tokens")]
)
def test_bad_markers_are_refused(tiny, start, end, message):
    config = ReasoningConfig(reasoning_start_str=start, reasoning_end_str=end)
    with pytest.raises(ValueError, match=message):
        small_llm(tiny, reasoning_config=config)
