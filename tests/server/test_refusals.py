"""What a server without any permitting flag refuses, and that it goes on afterwards."""

import codecs
import json
import socket

import httpx
import pytest

from stepgraph.cli.main import main
from tests.server.servers import GREEDY, PROMPT, QUESTION, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}


def test_bad_input_is_a_400_that_names_the_field(server, adapter):
    for path, field, value in [
        (COMPLETIONS, "prompt", []),
        (COMPLETIONS, "prompt", ""),
        (COMPLETIONS, "prompt", [10**6]),
        (COMPLETIONS, "prompt", [PROMPT, PROMPT * 200]),
        (COMPLETIONS, "prompt", [PROMPT] * 2049),
        (COMPLETIONS, "temperature", -1),
        (COMPLETIONS, "temprature", 1),
        (COMPLETIONS, "n", 129),
        (COMPLETIONS, "stop", ["a"] * 129),
        (COMPLETIONS, "stop", "a" * 257),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "logit_bias", {"999999": 1}),
        (COMPLETIONS, "best_of", 2),
        (COMPLETIONS, "echo", "yes"),
        (COMPLETIONS, "priority", [1]),
        (COMPLETIONS, "stream_options", {"include_usage": True}),
        (COMPLETIONS, "truncate_prompt_tokens", 0),
        (COMPLETIONS, "model", 3),
        (COMPLETIONS, "lora_request", adapter.lora_path),
        (COMPLETIONS, "multi_modal_data", {"image": adapter.lora_path}),
        (CHAT, "messages", None),
        (CHAT, "messages", [{"role": "user"}]),
        (CHAT, "messages", [{"role": "user", "content": PROMPT * 200}]),
        (CHAT, "max_completion_tokens", -1),
        (CHAT, "add_generation_prompt", "false"),
        (CHAT, "top_logprobs", 2),
        (CHAT, "response_format", BAD_SCHEMA),
        (CHAT, "tool_choice", "required"),
        (CHAT, "chat_template", "{{ 1 }}"),
        ("/tokenize", "chat_template", "{{ 1 }}"),
        ("/detokenize", "tokens", [-1]),
    ]:
        valid = {"prompt": PROMPT} if path == COMPLETIONS else {"messages": QUESTION}
        error = server.refusal(path, **({} if field == "tokens" else valid) | {field: value})
        assert error["param"] == field and field in error["message"], error

    hidden = {"messages": QUESTION, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert "--trust-request-chat-template" in server.refusal(CHAT, **hidden)["message"]
    assert "--runner pooling" in server.refusal("/v1/embeddings", input=PROMPT)["message"]
    assert "--max-queued-seqs" in server.refusal(COMPLETIONS, prompt=["a", "b"], n=101)["message"]


@pytest.mark.parametrize("repeats", [200, 20_000])
def test_a_prompt_past_the_context_is_refused_in_the_words_that_clients_look_for(server, repeats):
    text = PROMPT * repeats
    chat = {"messages": [{"role": "user", "content": text}]}
    for error in server.refusal(COMPLETIONS, prompt=text), server.refusal(CHAT, **chat):
        assert "This model's maximum context length is" in error["message"]


def test_bodies_and_their_limits(server):
    def status(content):
        return server.http.post(COMPLETIONS, content=content).status_code

    valid = json.dumps({"prompt": PROMPT} | GREEDY).encode()
    assert status(codecs.BOM_UTF8 + valid + b"\r\n") == status(iter([valid[:9], valid[9:]])) == 200
    nested = b'{"prompt": "a", "metadata": %b}' % (b"[" * 10**6)
    for body in (b"", b"[]", valid[:-1], nested, b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}'):
        assert status(body) == 400
    assert status(b" " * (2**25 + 1)) == status(b" " * 2**20 for _ in range(33)) == 413


def test_endless_headers_are_cut_off(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection, pytest.raises(OSError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 2**26)


def test_only_health_and_metrics_need_no_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    paths = [*server.http.get("/openapi.json").json()["paths"], "/openapi.json", "/unknown"]
    for key in ({}, {"authorization": "Bearer secre"}, {"authorization": "Basic secret"}):
        with httpx.Client(base_url=server.url, headers=key) as stranger:
            answers = {path: stranger.get(path) for path in paths}
        assert {x for x in paths if answers[x].status_code != 401} == {"/health", "/metrics"}
        assert answers[CHAT].json() == {"error": "Unauthorized"}


def test_routes_that_change_the_engine_are_off(server):
    for path in (
        "/sleep",
        "/pause",
        "/collective_rpc",
        "/v1/load_lora_adapter",
        "/scale_elastic_ep",
    ):
        assert server.refusal(path, 404)["type"] == "NotFoundError"


def test_a_web_page_cannot_call(server):
    page = {"origin": "https://example.com"}
    response = server.http.post(COMPLETIONS, json={"prompt": PROMPT}, headers=page)
    assert response.status_code == 403 and "--allowed-origins" in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_503_until_a_client_leaves(server, stream):
    body = json.dumps({"prompt": [PROMPT] * 200, **GREEDY, "max_tokens": 240, "stream": stream})
    head = f"authorization: Bearer secret\r\ncontent-length: {len(body)}"
    url = httpx.URL(server.url)
    before = server.metric("generation_tokens_total")
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("num_requests_running"))
        assert "queue is full" in server.refusal(COMPLETIONS, 503, prompt=PROMPT)["message"]
    wait_until(server.is_idle)
    assert server.metric("generation_tokens_total") - before < 200 * 240
    assert server.post(COMPLETIONS, prompt=PROMPT, **GREEDY)["usage"]["completion_tokens"] == 12


def test_bad_flags_fail_before_the_model_loads(server, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for flags, cause in [
        (["--port", str(httpx.URL(server.url).port)], "cannot listen on 127.0.0.1"),
        (["--api-key", ""], "--api-key is empty"),
        (["--lora-modules", "a=b"], "needs --enable-lora"),
        (["--ssl-certfile", "missing.pem"], "--ssl-certfile"),
        (["--allowed-origins", '"*"'], "--allowed-origins must be a list"),
        (["--port", "0", "--tool-call-parser", "hermess"], "tool_call_parser"),
    ]:
        assert main(["serve", "missing-model", *flags]) == 2
        assert cause in capsys.readouterr().err
