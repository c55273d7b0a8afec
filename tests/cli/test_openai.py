"""OpenAI's batch files run as they are, and its client's types read what `run-batch` writes."""

import json

import pytest

from stepgraph.cli.main import main
from tests.cli.conftest import write_rows
from tests.cli.test_columns import HI, RESPONSE_FORMAT
from tests.engines import complete, greedy


def request(name, url, **body):
    body = {"model": "gpt-4o", "temperature": 0, "user": "me"} | body
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


CHAT = "/v1/chat/completions"
REQUESTS = [
    request("a", CHAT, messages=HI, response_format=RESPONSE_FORMAT),
    request("b", CHAT, messages=HI, max_completion_tokens=3, logprobs=True, top_logprobs=2),
    request("c", "/v1/completions", prompt=["Hi"], logprobs=1, ignore_eos=True),
    request("d", "/v1/embeddings", prompt="Hi"),
    request("e", CHAT, prompt="Hi"),
    request("f", CHAT, messages=HI, topic="mine"),
]


@pytest.fixture
def results(command, tiny, tmp_path):
    files = "-i", write_rows(tmp_path / "in.jsonl", REQUESTS), "-o", tmp_path / "out.jsonl"
    arguments = [str(x) for x in ("run-batch", *files, "--model", tiny, "--served-model-name", "m")]
    assert main(arguments) == 1
    assert main(arguments) == 2  # it would replace the output
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]


@pytest.mark.usefixtures("results")
@pytest.mark.parametrize("text", ["my notes", '{"id": "batch_req_00000000"}'])
def test_another_file_at_the_outputs_name_is_left_alone(tiny, tmp_path, text):
    files = "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"
    arguments = [str(x) for x in ("run-batch", *files, "--model", tiny, "--resume")]
    assert main(arguments) == 1
    files[3].write_text(text)
    assert (main(arguments), files[3].read_text()) == (2, text)


def test_generate_takes_them_too(rows):
    first, *_ = rows(REQUESTS, "--chat", max_tokens=None)
    assert (first["id"], first["extra"]) == ("a", {"method": "POST", "url": CHAT})
    assert first["outputs"][0]["json"].keys() == {"tide"}


def test_results_are_in_input_order_with_errors_in_their_places(results, llm):
    assert [result["custom_id"] for result in results] == list("abcdef")
    assert [x["response"]["status_code"] for x in results] == [200] * 3 + [400] * 3
    messages = [result["error"]["message"] for result in results[3:]]
    for message, start in zip(messages, ["url must", "the body of", "'topic' is not"], strict=True):
        assert message.startswith(start)
    assert results[2]["response"]["body"]["choices"][0]["text"] == (
        complete(llm, "Hi", greedy(16)).text
    )


def test_vllms_logprob_fields_come_as_from_the_server(command, llm, tiny, tmp_path):
    short = {"max_tokens": 1, "prompt_logprobs": 0}
    requests = [
        request("a", CHAT, messages=HI, logprobs=True, logprob_token_ids=[7, 8], **short),
        request("b", "/v1/completions", prompt=[5, 6], **short),
    ]
    files = "-i", write_rows(tmp_path / "in.jsonl", requests), "-o", tmp_path / "out.jsonl"
    assert main([str(x) for x in ("run-batch", *files, "--model", tiny)]) == 0
    lines = files[3].read_text().splitlines()
    chat, completion = (json.loads(line)["response"]["body"] for line in lines)

    (answer,) = llm.chat(HI, greedy(1, logprob_token_ids=[7, 8]), use_tqdm=False)
    expected = sorted((x.logprob for x in answer.outputs[0].logprobs[0].values()), reverse=True)
    (position,) = chat["choices"][0]["logprobs"]["content"]
    assert [x["logprob"] for x in position["top_logprobs"]] == pytest.approx(expected, abs=1e-4)
    assert list(chat["prompt_logprobs"][1]) == [str(answer.prompt_token_ids[1])]

    first, second = completion["choices"][0]["prompt_logprobs"]
    assert first is None
    assert second["6"].keys() == {"logprob", "rank", "decoded_token"}


def test_openais_types_read_the_bodies(results):
    types = pytest.importorskip("openai.types")
    chat = pytest.importorskip("openai.types.chat")
    bodies = [result["response"]["body"] for result in results]
    structured, scored = (chat.ChatCompletion.model_validate(x, strict=True) for x in bodies[:2])
    assert json.loads(structured.choices[0].message.content).keys() == {"tide"}
    assert (scored.model, scored.usage.completion_tokens) == ("m", 3)
    assert scored.choices[0].finish_reason == "length"
    for position in scored.choices[0].logprobs.content:
        best, second = position.top_logprobs
        assert position.logprob == best.logprob >= second.logprob

    completion = types.Completion.model_validate(bodies[2], strict=True)
    assert len(completion.choices[0].logprobs.token_logprobs) == 16
    assert types.ErrorObject.model_validate(bodies[3]["error"]).type == "invalid_request_error"
