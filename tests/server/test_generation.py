"""Completions and chats through OpenAI's client, against what `LLM` gives."""

import asyncio
import json
import threading

import jsonschema
import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from stepgraph import SamplingParams
from stepgraph.outputs import CompletionOutput, Logprobs, RequestOutput
from stepgraph.server.generation import Reply
from tests.engines import complete, greedy, prompts_of, run, sampled, small_llm
from tests.server.servers import GREEDY, PROMPT, QUESTION

NO_EOS = {"extra_body": {"ignore_eos": True}}


def test_completions_of_several_prompts_whole_and_streamed(server, llm):
    prompts = [PROMPT, "On market days"]
    fields = {"n": 2, "seed": 3, "logprobs": 2, "stop": ["e t", "ai"], "max_tokens": 40}
    outputs = run(llm, prompts, sampled(**fields))
    expected = [completion for output in outputs for completion in output.outputs]
    create = server.openai.completions.create
    whole = create(model="tiny", prompt=prompts, **fields | NO_EOS)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, closing = create(model="tiny", prompt=prompts, **fields | NO_EOS | options)

    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice, completion in zip(whole.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (completion.text, completion.finish_reason)
        chosen = pytest.approx(completion.logprobs.logprobs[:, 0].tolist(), abs=1e-3)
        assert choice.logprobs.token_logprobs == chosen
        assert list(map(len, choice.logprobs.top_logprobs)) == list(map(len, completion.logprobs))

        parts = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [x.finish_reason for x in parts] == [None] * (len(parts) - 1) + [
            choice.finish_reason
        ]
        for name in ("tokens", "text_offset"):
            joined = [x for part in parts for x in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)
    for usage in (whole.usage, closing.usage):
        assert usage.prompt_tokens == sum(len(output.prompt_token_ids) for output in outputs)
        assert usage.completion_tokens == sum(len(x.token_ids) for x in expected)
    assert closing.choices == []


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt(server, llm, max_tokens, stream):
    (expected,) = run(llm, PROMPT, greedy(max_tokens, prompt_logprobs=1))
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = server.openai.completions.create(model="tiny", prompt=PROMPT, stream=stream, **fields)
    parts = [chunk.choices[0] for chunk in (reply if stream else [reply])]

    assert "".join(part.text for part in parts) == PROMPT + expected.outputs[0].text
    first, *others = [x for part in parts for x in part.logprobs.token_logprobs]
    scores = expected.prompt_logprobs.logprobs[:, 0].tolist()
    assert first is None and len(others) == len(scores) + max_tokens
    assert others[: len(scores)] == pytest.approx(scores, abs=1e-3)
    assert "".join(parts[0].logprobs.tokens).startswith("<s>" + PROMPT)


def test_a_chat_whole_and_streamed(server, llm):
    (expected,) = llm.chat(QUESTION, sampled(20, n=2, seed=1), use_tqdm=False)
    fields = {"n": 2, "seed": 1, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 3}
    request = {"model": "tiny", "messages": QUESTION, **fields, **NO_EOS}
    whole = server.openai.chat.completions.create(**request)
    chunks = list(server.openai.chat.completions.create(**request, stream=True))
    ChatCompletion.model_validate(whole.to_dict())  # the client itself checks nothing

    assert whole.usage.prompt_tokens == len(expected.prompt_token_ids)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    for choice, completion in zip(whole.choices, expected.outputs, strict=True):
        assert choice.message.content == completion.text
        assert [len(x.top_logprobs) for x in choice.logprobs.content] == [3] * 20
        opening, *parts = [x for y in chunks for x in y.choices if x.index == choice.index]
        assert (opening.delta.role, opening.delta.content) == ("assistant", "")
        assert "".join(part.delta.content or "" for part in parts) == completion.text
        tokens = [x.token for part in parts for x in part.logprobs.content]
        assert tokens == [x.token for x in choice.logprobs.content]
        assert parts[-1].finish_reason == choice.finish_reason == "length"


def test_the_default_lengths_are_16_tokens_and_the_rest_of_the_context(server):
    completion = server.post("/v1/completions", prompt=PROMPT, ignore_eos=True, max_tokens=None)
    chat = server.post("/v1/chat/completions", messages=QUESTION, ignore_eos=True)
    assert completion["usage"]["completion_tokens"] == 16
    assert chat["usage"]["total_tokens"] == 256
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256") as caught:
        server.openai.chat.completions.create(model="tiny", messages=QUESTION, max_tokens=250)
    assert caught.value.param == "max_tokens"


def test_usage_counts_cached_tokens_within_a_salt(server):
    ids = prompts_of(100, seed=22)[0]["prompt_token_ids"]
    replies = [server.post("/v1/completions", prompt=ids, cache_salt=x, **GREEDY) for x in "aab"]
    first, second, other = (x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in replies)
    assert first == other == 0 and 64 <= second < 100


def test_vllms_fields(server, llm):
    ids = llm.get_tokenizer().encode(PROMPT)
    extras = {"return_token_ids": True, "return_tokens_as_token_ids": True, "request_id": "mine"}
    scores = {"logprobs": 0, "prompt_logprobs": 1, "truncate_prompt_tokens": 3}
    reply = server.post("/v1/completions", prompt=ids, **GREEDY | extras | scores)
    (choice,) = reply["choices"]
    assert reply["id"] == "cmpl-mine" and choice["prompt_token_ids"] == ids[-3:]
    assert choice["token_ids"] == complete(llm, ids[-3:], greedy()).token_ids
    assert choice["logprobs"]["tokens"] == [f"token_id:{x}" for x in choice["token_ids"]]
    first, _, last = choice["prompt_logprobs"]
    assert first is None and last[str(ids[-1])].keys() == {"logprob", "rank", "decoded_token"}


def test_response_format_is_enforced(server):
    schema = {
        "type": "object",
        "properties": {"port": {"enum": ["Oslo", "Hull"]}},
        "required": ["port"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "tide", "schema": schema}}
    reply = server.openai.chat.completions.create(
        model="tiny", messages=QUESTION, response_format=form, seed=0, n=3
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_an_adapter_is_a_model(server, tiny, adapter):
    assert [model.id for model in server.openai.models.list()] == ["tiny", "tuned"]
    assert server.openai.models.retrieve("tuned").parent == "tiny"
    with small_llm(tiny, enable_lora=True) as llm:
        outputs = run(llm, [PROMPT] * 2, greedy(), lora_request=[None, adapter])
    replies = [
        server.post("/v1/completions", model=x, prompt=PROMPT, **GREEDY) for x in ("tiny", "tuned")
    ]
    texts = [reply["choices"][0]["text"] for reply in replies]
    assert texts == [output.outputs[0].text for output in outputs] and texts[0] != texts[1]
    with pytest.raises(openai.NotFoundError, match="tunde"):
        server.openai.completions.create(model="tunde", prompt=PROMPT)


def test_tokenize_and_detokenize(server, llm):
    tokenizer = llm.get_tokenizer()
    reply = server.post("/tokenize", prompt=PROMPT, return_token_strs=True)
    ids = tokenizer.encode(PROMPT)
    strings = tokenizer.convert_ids_to_tokens(ids)
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 256, "token_strs": strings}
    assert server.post("/detokenize", tokens=ids) == {"prompt": "<s>" + PROMPT}
    rendered = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert server.post("/tokenize", messages=QUESTION)["tokens"] == rendered


def test_metrics_count_a_streamed_request(server):
    counts = {
        "generation_tokens_total": 12,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "request_generation_tokens_sum": 12,
    }
    before = {name: server.metric(name) for name in counts}
    server.http.post("/v1/completions", json={"prompt": PROMPT, "stream": True} | GREEDY)
    assert {name: server.metric(name) - before[name] for name in counts} == counts
    assert server.metric("inter_token_latency_seconds_count")
    assert {(x.labels["model_name"], x.labels["engine"]) for x in server.samples()} == {
        ("tiny", "0")
    }


def test_logprobs_that_gathered_for_a_slow_reader_are_decoded_beside_the_event_loop():
    class Threads(Reply):
        id_prefix = object_name = chunk_object_name = ""
        _whole = None

        def _chunks(self, position, output):
            return [{"in_loop": threading.current_thread() is threading.main_thread()}]

    async def outputs():
        for num_tokens in (1, 100):
            logprobs = Logprobs(np.zeros((num_tokens, 6, 3), np.int32), None)
            completion = CompletionOutput(0, "", [0] * num_tokens, logprobs=logprobs)
            yield 0, RequestOutput("id", None, [0], None, [completion], False)

    async def main():
        reply = Threads({"stream": True}, "tiny", SamplingParams(logprobs=5), False)
        return [json.loads(event[5:])["in_loop"] async for event in reply._events(outputs())]

    assert asyncio.run(main()) == [True, False]
