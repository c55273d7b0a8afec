"""What flags turn on: controls, adapters, templates, parsers, origins and other listeners."""

import concurrent.futures
import json
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.checkpoints import EOS, TEMPLATE, save_checkpoint, tokenizer
from tests.engines import complete, greedy, small_llm
from tests.runtime.text.parsing.answers import named, tool
from tests.server.servers import GREEDY, PROMPT, QUESTION, serving

pytestmark = pytest.mark.slow

PAGE = "https://chat.example"
TOOLS = [tool("tide", {"port": {"enum": ["Oslo", "Hull"]}}, required=["port"])]
CALL = '{"name": "tide", "arguments": {"port": "Oslo"}}'
ANSWER = f"<think>Moon.</think>Wait.<tool_call>{CALL}</tool_call>"


@pytest.fixture(scope="module")
def server(tiny):
    flags = {
        "--allowed-origins": json.dumps([PAGE]),
        "--root-path": "/llm",
        "--tool-call-parser": "hermes",
        "--reasoning-parser": "qwen3",
        "--logits-processors": "tests.runtime.sampling.script:Script",
        "--max-model-len": "1K",
        "--hf-overrides.max_position_embeddings": 1024,
        "--default-chat-template-kwargs": '{"greeting": "The tide"}',
        "--chat-template": "{{ greeting }}" + TEMPLATE,
        "--hf-token": "hf_private",
    }
    switches = (
        "--dev-mode --enable-sleep-mode --enable-lora --allow-runtime-lora-updating "
        "--trust-request-chat-template --enable-auto-tool-choice"
    )
    words = [word for pair in flags.items() for word in pair]
    with serving(tiny, *words, *switches.split(), key="secret") as server:
        yield server


def text_of(server, **fields):
    return server.post("/v1/completions", prompt=PROMPT, **GREEDY | fields)["choices"][0]["text"]


def test_sleeping_and_reloading_weights_hold_requests(server, tiny, tmp_path):
    other = save_checkpoint("qwen3", tmp_path, seed=1)
    with small_llm(other) as llm:
        expected = complete(llm, PROMPT, greedy()).text
    http = server.http
    assert http.post("/sleep?level=two").json()["error"]["param"] == "level"
    assert http.post("/wake_up?tags=all").json()["error"]["param"] == "tags"
    assert http.post("/sleep?level=2").is_success and http.get("/is_sleeping").json()["is_sleeping"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        held = threads.submit(text_of, server)
        assert http.get("/health").is_success and http.get("/metrics").is_success
        assert http.post("/wake_up?tags=weights").is_success
        server.post("/collective_rpc", method="reload_weights", args=[str(other)])
        assert not held.done() and http.post("/wake_up").is_success
        assert held.result() == expected

    assert http.post("/pause").is_success and http.get("/is_paused").json() == {"is_paused": True}
    server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(tiny)})
    assert http.post("/resume").is_success and text_of(server) != expected
    assert "TypeError" in server.refusal("/collective_rpc", method="sleep", args=[1, 2])["message"]
    info = http.get("/server_info")
    assert info.json()["vllm_config"]["max_model_len"] == 1024 and "hf_private" not in info.text


def test_adapters_load_and_unload(server, adapter, tmp_path):
    load, unload = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    fields = {"lora_name": "tuned", "lora_path": adapter.lora_path}
    assert server.refusal(load, lora_name="a", lora_path=str(tmp_path))["param"] == "lora_path"
    assert server.http.post(load, json=fields).is_success
    assert text_of(server, model="tuned") != text_of(server)
    assert server.refusal(load, **fields)["param"] == "lora_name"
    assert server.http.post(load, json=fields | {"load_inplace": True}).is_success
    assert server.http.post(unload, json={"lora_name": "tuned"}).is_success
    server.refusal(unload, 404, lora_name="tuned")
    server.refusal("/v1/completions", 404, model="tuned", prompt=PROMPT)


def test_of_two_adapters_with_one_name_only_one_loads(server, adapter):
    def load(_):
        fields = {"lora_name": "raced", "lora_path": adapter.lora_path}
        return server.http.post("/v1/load_lora_adapter", json=fields)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        refusals = [x.json()["error"] for x in threads.map(load, range(8)) if not x.is_success]
    assert [(x["code"], x["param"]) for x in refusals] == [(400, "lora_name")] * 7


def test_a_requests_template_goes_before_the_servers(server):
    def rendered(**fields):
        tokens = server.post("/tokenize", messages=QUESTION, **fields)["tokens"]
        return tokenizer().decode(tokens)

    assert rendered().startswith("The tide<s>[user]")
    assert rendered(chat_template_kwargs={"greeting": "Hi"}).startswith("Hi<s>")
    assert rendered(chat_template="{{ messages[0].content }}") == QUESTION[0]["content"]


@pytest.mark.parametrize(
    ("choice", "finish_reason"),
    [("auto", "tool_calls"), ("required", "tool_calls"), (named("tide"), "stop")],
)
def test_tool_calls_whole_and_streamed(server, choice, finish_reason):
    request = {"model": "tiny", "messages": QUESTION, "tools": TOOLS, "tool_choice": choice}
    request |= {"seed": 0, "n": 2, "parallel_tool_calls": False}
    if choice == "auto":
        script = [*tokenizer().encode(ANSWER, add_special_tokens=False), EOS]
        request["extra_body"] = {"vllm_xargs": {"script": script}}
    chats = server.openai.chat.completions
    with chats.stream(**request) as stream:  # the client joins the deltas
        streamed = stream.get_final_completion()

    for reply in (chats.create(**request), streamed):
        for answer in reply.choices:
            (call,) = answer.message.tool_calls
            assert (call.function.name, answer.finish_reason) == ("tide", finish_reason)
            assert json.loads(call.function.arguments) in ({"port": "Oslo"}, {"port": "Hull"})
            if choice == "auto":
                assert (answer.message.reasoning, answer.message.content) == ("Moon.", "Wait.")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Noon."}
    history = [*QUESTION, answer.message, result]
    assert chats.create(model="tiny", messages=history, tools=TOOLS, max_tokens=2).choices


def test_an_allowed_page_can_call_behind_a_prefix(server):
    asking = {"origin": PAGE, "access-control-request-method": "POST"}
    assert httpx.options(f"{server.url}/v1/completions", headers=asking).is_success
    reply = server.http.get("/llm/v1/models", headers={"origin": PAGE})
    assert reply.is_success and reply.headers["access-control-allow-origin"] == PAGE
    assert server.http.get("/v1/models", headers={"origin": PAGE + ".org"}).status_code == 403
    statuses = [httpx.get(f"{server.url}/llm/{x}").status_code for x in ("health", "version")]
    assert statuses == [200, 401]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
def test_https_on_a_unix_socket(tiny, tmp_path, monkeypatch):
    key, certificate, path = (tmp_path / name for name in ("key", "certificate", "s"))
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    with serving(
        tiny, "--uds", path, "--ssl-keyfile", key, "--ssl-certfile", certificate
    ) as server:
        trusting = ssl.create_default_context(cafile=certificate)
        with httpx.Client(transport=httpx.HTTPTransport(uds=str(path), verify=trusting)) as http:
            assert http.get("https://localhost/health").is_success
            assert http.get("https://localhost/version").status_code == 401
        server.process.terminate()
        assert server.process.wait(30) == 0 and not path.exists()
