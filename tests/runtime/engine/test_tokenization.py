"""`tokenization_kwargs` against transformers' tokenizer, and bare lists of ids."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from stepgraph import PoolingParams
from stepgraph.runtime.engine.raw_request import RawRequest
from tests.checkpoints import TEXT
from tests.engines import greedy, run, small_llm
from tests.runtime.multimodal.checkpoints import save_embedder

SHORT = TEXT[:200]
LONG = TEXT * (200_000 // len(TEXT))


def prompt_ids(llm, prompt, max_tokens=1, **options):
    (output,) = run(llm, prompt, greedy(max_tokens), tokenization_kwargs=options)
    return output.prompt_token_ids


def expected_ids(folder, text, side, length, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side=side)
    return tokenizer(text, truncation=True, max_length=length, **options)["input_ids"]


@pytest.mark.parametrize("text", [SHORT, LONG], ids=["short", "long"])
def test_generation_keeps_the_end_of_a_text_and_its_special_tokens(llm, tiny, text):
    end = expected_ids(tiny, text, "left", 9)
    assert prompt_ids(llm, text, truncate_prompt_tokens=9) == end
    assert prompt_ids(llm, text, truncation=True, max_length=9, padding=False) == end
    start = prompt_ids(llm, text, truncate_prompt_tokens=9, truncation_side="right")
    assert start == expected_ids(tiny, text, "right", 9)
    bare = prompt_ids(llm, text, truncate_prompt_tokens=9, add_special_tokens=False)
    assert bare == expected_ids(tiny, text, "left", 9, add_special_tokens=False)


def test_minus_one_leaves_room_for_the_output(llm):
    ids = list(range(2, 302))
    for max_tokens, length in ((4, 252), (None, 255), (999, 255)):
        assert prompt_ids(llm, ids, max_tokens, truncate_prompt_tokens=-1) == ids[-length:]
    assert prompt_ids(llm, ids[:5], truncation=True) == ids[:5]


def test_chat_takes_them_too(llm):
    def ids(**options):
        messages = [{"role": "user", "content": SHORT}]
        (output,) = llm.chat(messages, greedy(1), False, tokenization_kwargs=options)
        return output.prompt_token_ids

    assert ids(truncate_prompt_tokens=5) == ids()[-5:]
    assert ids(add_special_tokens=True)[1:] == ids()


def test_each_request_of_a_batch_has_its_own_options(llm):
    raws = [RawRequest(SHORT, greedy(), add_special_tokens=x) for x in (True, False)]
    first, second = llm.executor.prepare(raws)
    assert first.prompt_token_ids[1:].tolist() == second.prompt_token_ids.tolist()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_embedder("bert", tmp_path_factory.mktemp("embedder"))
    with small_llm(folder, max_model_len=32) as llm:
        yield folder, llm


def test_threads_do_not_see_each_others_truncation(embedder):
    folder, llm = embedder
    executor = llm.executor

    def prepare(length):
        raw = RawRequest(SHORT, PoolingParams(), truncate_prompt_tokens=length)
        expected = expected_ids(folder, SHORT, "right", length)

        def check():
            requests = executor.prepare([raw] * 4)
            executor.end_call(requests)
            assert [x.prompt_token_ids.tolist() for x in requests] == [expected] * 4

        return check

    def refuse_a_long_text():
        with pytest.raises(ValueError, match="far more than max_model_len"):
            executor.prepare([RawRequest(LONG, PoolingParams())])

    def encode_whole():
        assert executor.tokenizer().encode([SHORT], True) == [whole]

    def repeat_until_done(work):
        while not long_texts.done():
            work()

    whole = expected_ids(folder, SHORT, "right", 999)
    works = [prepare(5), prepare(17), encode_whole]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            long_texts = pool.submit(lambda: [refuse_a_long_text() for _ in range(8)])
            list(pool.map(repeat_until_done, works))
            long_texts.result()
    finally:
        sys.setswitchinterval(interval)


def test_pooling_keeps_the_start_of_a_text(embedder):
    folder, llm = embedder

    def ids(**options):
        return llm.embed(SHORT, use_tqdm=False, tokenization_kwargs=options)[0].prompt_token_ids

    assert ids(truncation=True) == expected_ids(folder, SHORT, "right", 32)
    end = ids(truncate_prompt_tokens=9, truncation_side="left")
    assert end == expected_ids(folder, SHORT, "left", 9)
    bare = ids(truncate_prompt_tokens=9, add_special_tokens=False)
    assert bare == expected_ids(folder, SHORT, "right", 9, add_special_tokens=False)
    with pytest.raises(ValueError, match="contradicts"):
        llm.embed("a", truncate_prompt_tokens=4, tokenization_kwargs={"truncation": True})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ({"truncate_prompt_tokens": 1}, "leaves only the special ones"),
        ({"truncation_side": "up"}, "truncation_side must be"),
        ({"add_special_tokens": "no"}, "add_special_tokens must be"),
        ({"max_length": 4}, "needs truncation=True"),
        ({"max_length": 4, "truncation": True, "truncate_prompt_tokens": 5}, "contradicts"),
        ({"padding": "max_length"}, "padding must be"),
        ({"truncaton": True}, "nearest known one is 'truncation'"),
    ],
)
def test_a_bad_option_is_named(llm, options, message):
    with pytest.raises(ValueError, match=message):
        prompt_ids(llm, SHORT, **options)


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
def test_bare_ids_are_a_prompt(llm, form):
    def prompts_read(given):
        return [output.prompt_token_ids for output in run(llm, given, greedy(1))]

    assert prompts_read(form([5, 6])) == [[5, 6]]
    assert prompts_read(form([[5, 6], [7, 8]])) == [[5, 6], [7, 8]]
    assert prompts_read([form([5]), {"prompt_token_ids": [7]}]) == [[5], [7]]
    assert prompts_read(np.array(["a", "b"])) == prompts_read(["a", "b"])


@pytest.mark.parametrize(
    ("prompts", "message"),
    [([[]], "empty"), ([5, "a"], "an id in"), ([1.5], "an id in"), (["a", 5], "a prompt must be")],
)
def test_bad_bare_ids_are_named(llm, prompts, message):
    with pytest.raises(ValueError, match=message):
        run(llm, prompts, greedy())
