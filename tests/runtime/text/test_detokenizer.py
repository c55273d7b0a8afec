"""Detokenizing, stop strings and streams."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepgraph import SamplingParams
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import BOS, tokenizer
from tests.engines import complete, greedy, metric, run, sampled, small_llm


def detokenized(text, **fields):
    """Fed a token at a time. Returns the text, the stop string, and what was settled on the way."""
    ids = np.array(tokenizer()(text)["input_ids"])
    detokenizer = Detokenizer(Tokenizer(tokenizer()), SamplingParams(**fields), prompt_length=1)
    settled = []
    for end in range(2, len(ids) + 1):
        if found := detokenizer.extend(ids[:end]):
            return detokenizer.text, found, settled
        settled.append(detokenizer.text[: detokenizer.stable_length()])
    found = detokenizer.close(ids, drop_last=False)
    return detokenizer.text, found, settled


@settings(max_examples=60)
@given(st.text("ab é潮🌊\n", max_size=20), st.lists(st.text("ab é🌊", min_size=1, max_size=3)))
def test_text_grows_in_whole_characters_up_to_the_stop_that_ends_first(text, stops):
    result, found, settled = detokenized(text, stop=stops)
    ends = [(text.find(x) + len(x), text.find(x), x) for x in stops if x in text]
    _, start, stop = min(ends, default=(0, len(text), None))
    assert (result, found) == (text[:start], stop)
    assert all(result.startswith(part) for part in settled)


def test_special_tokens_are_kept_on_request():
    assert detokenized("a</s>b")[0] == "ab"
    assert detokenized("a</s>b", skip_special_tokens=False)[0] == "a</s>b"


def test_text_is_what_the_tokenizer_decodes(llm):
    for output in run(llm, ["The tide"] * 4, [sampled(40, seed=seed) for seed in range(4)]):
        completion = output.outputs[0]
        assert completion.text == tokenizer().decode(completion.token_ids, skip_special_tokens=True)
    assert complete(llm, "The tide", greedy(detokenize=False)).text == ""


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_ends_the_request(llm, keep):
    free = complete(llm, "The tide", sampled(60, seed=1))
    stop = next(x for i in range(20, 99) if (x := free.text[i : i + 2]).isalpha() and x.isascii())
    params = sampled(60, seed=1, stop=["never", stop], include_stop_str_in_output=keep)
    stopped = complete(llm, "The tide", params)
    assert stopped.text == free.text[: free.text.find(stop)] + stop * keep
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", stop)
    assert stopped.token_ids == free.token_ids[: len(stopped.token_ids)] != free.token_ids
    assert "".join(llm.stream("The tide", params)) == stopped.text


def test_a_request_ends_at_the_very_token_that_completes_its_stop_string(tiny):
    allowed = tokenizer().encode("the tide told éèê", add_special_tokens=False)
    with small_llm(tiny) as llm:
        for seed, choose in enumerate([str.isalpha, str.isspace, lambda x: "\x7f" < x < "\ufffd"]):
            fields = {"seed": seed, "allowed_token_ids": allowed, "temperature": 5}
            free = complete(llm, "The tide", sampled(40, **fields))
            stop = next(filter(choose, free.text[10:]))
            ids = complete(llm, "The tide", sampled(40, stop=stop, **fields)).token_ids
            assert stop in tokenizer().decode(ids)
            assert stop not in tokenizer().decode(ids[:-1], skip_special_tokens=True)


def test_a_stream_yields_the_text_as_it_comes(llm):
    params = sampled(40, seed=3)
    before = metric(llm, "generation_tokens")
    stream = llm.stream("The tide", params)
    first = next(stream)
    assert metric(llm, "generation_tokens") - before < 10
    assert first + "".join(stream) == complete(llm, "The tide", params).text


def test_dropping_a_stream_aborts_its_request(llm):
    stream = llm.stream("The tide", sampled(200))
    next(stream)
    assert metric(llm, "num_requests_running") == 1
    del stream
    gc.collect()
    assert metric(llm, "num_requests_running") == metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize(
    ("stop", "keep", "text"),
    [
        ("<s>", False, "a"),
        ("<s>c", False, "ab"),
        ("<s>c", True, "ab<s>c"),
        ("<s>x", False, "abcd"),
        ("<s>x", True, "abcd"),
        (["<s>x", "s", "bc"], False, "a"),
    ],
)
def test_a_stop_string_may_spell_a_skipped_special_token(stop, keep, text):
    source = "a<s>bc" if "bc" in stop else "a<s>b<s>cd<s>"
    result, found, settled = detokenized(source, stop=stop, include_stop_str_in_output=keep)
    assert result == text
    assert (found is None) == (text == "abcd")
    assert all(result.startswith(part) for part in settled)


def test_a_special_token_stops_a_request_by_its_text(llm):
    params = greedy(9, logit_bias={BOS: 100}, stop="<s>", min_tokens=2)
    completion = complete(llm, "a", params)
    assert (completion.token_ids, completion.text, completion.stop_reason) == ([BOS] * 3, "", "<s>")


def test_progress_goes_to_standard_error(llm, capsys):
    llm.generate(["a", "b"], greedy(2))
    printed = capsys.readouterr()
    assert "2/2" in printed.err
    assert not printed.out


def test_without_a_tokenizer_text_is_refused(tiny):
    with small_llm(tiny, skip_tokenizer_init=True) as llm:
        assert complete(llm, {"prompt_token_ids": [4]}, greedy(3)).text == ""
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            llm.generate("text")
