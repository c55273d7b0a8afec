"""Other programs as clients: lm-eval, schemathesis and `stepgraph bench serve`."""

import json
import subprocess
import sys

import pytest

from stepgraph.cli.main import main
from tests.server.servers import PROMPT, QUESTION, serving
from tests.test_lm_eval import DOCUMENTS, SMOLLM, responses

pytestmark = pytest.mark.slow


@pytest.mark.network
def test_lm_eval_gives_the_scores_of_the_offline_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import lm_eval.tasks  # noqa: F401

    import stepgraph.lm_eval  # noqa: F401

    data = tmp_path / "task.jsonl"
    data.write_text("\n".join(map(json.dumps, DOCUMENTS)))
    expected = responses("stepgraph", {"max_model_len": 256, "enforce_eager": True}, data)
    with serving(SMOLLM, "--served-model-name", SMOLLM) as server:
        client = {"model": SMOLLM, "base_url": f"{server.url}/v1/completions", "max_length": 256}
        found = responses("local-completions", client | {"batch_size": 4}, data)

    assert found["generate_until"] == expected["generate_until"]
    assert found["loglikelihood_rolling"] == pytest.approx(expected["loglikelihood_rolling"], 1e-4)
    scores, are_greedy = zip(*expected["multiple_choice"], strict=True)
    assert [x for x, _ in found["multiple_choice"]] == pytest.approx(scores, 1e-4)
    assert tuple(x for _, x in found["multiple_choice"]) == are_greedy


def test_schemathesis_finds_no_500(server, tmp_path):
    pytest.importorskip("schemathesis")
    options = "--checks not_a_server_error --mode all --max-examples 100 --seed 0 --no-color"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += [*options.split(), "--header", f"Authorization: Bearer {server.key}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    num_routes = sum(map(len, server.http.get("/openapi.json").json()["paths"].values()))
    assert f"Tested: {num_routes}" in done.stdout, done.stdout


def test_any_value_of_any_field_of_a_valid_request_is_no_500(server):
    """Most of schemathesis's requests fail the first check, and so never meet the later ones."""
    deep = json.loads("[" * 190 + "]" * 190)
    scalars = [True, 0, -1, 2**63, 10**400, 1e308, 0.5, "", "a", "\0"]
    values = [*scalars, *([x] for x in scalars), [], [None], [[]], [{}], deep, {}, {"a": deep}]
    values += [{key: x} for key in ("type", "1", "json", "regex", "choice") for x in (3, "(", [[]])]
    values += [{x: 1} for x in ("tools", "tokenize", "messages", "self", "return_tensors")]
    call = {"id": "a", "type": "function", "function": {"name": "a", "arguments": "{}"}}
    valid = {
        "/v1/completions": {"prompt": PROMPT, "max_tokens": 1},
        "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 1},
        "/tokenize": {"messages": QUESTION},
        "/detokenize": {"tokens": [1]},
    }
    paths = server.http.get("/openapi.json").json()["paths"]
    bodies = [
        (path, body | {name: value})
        for path, body in valid.items()
        for name in paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"][
            "properties"
        ]
        for value in values
    ]
    for value in values:
        functions = [{"name": "a"} | {key: value} for key in ("name", "parameters", "description")]
        inner = [
            *(
                {"tools": [{"type": "function", "function": x}], "tool_choice": "required"}
                for x in functions
            ),
            *({"messages": [QUESTION[0] | {key: value}]} for key in ("role", "content", "name")),
            *(
                {"messages": [{"role": "assistant", "tool_calls": [call | {key: value}]}]}
                for key in call
            ),
            {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}},
            {"response_format": {"type": "structural_tag", "format": value}},
        ]
        bodies += [("/v1/chat/completions", valid["/v1/chat/completions"] | x) for x in inner]
    failed = [
        x for x in bodies if server.http.post(x[0], json=x[1]).status_code not in (200, 400, 404)
    ]
    assert not failed, repr(failed)[:3000]


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_bench_serve_counts_what_the_server_made(
    server, tiny, tmp_path, backend, capsys, monkeypatch
):
    url, results = server.url, tmp_path / "results.json"
    command = (
        f"bench serve --model {tiny} --served-model-name tiny --base-url {url} --backend {backend} "
        f"--input-len 20 --output-len 8 --num-prompts 12 --max-concurrency 4 "
        f"--output-json {results}"
    ).split()
    assert main(command) == 2 and "status 401" in capsys.readouterr().err
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    before = server.metric("generation_tokens_total")
    assert main(command) == 0 and "Inter-token latency (ms): mean" in capsys.readouterr().out

    figures = json.loads(results.read_text())
    assert figures["total_output_tokens"] == 12 * 8
    assert server.metric("generation_tokens_total") - before == 13 * 8  # with the warm-up
    assert 0 < figures["median_ttft_ms"] <= figures["p99_ttft_ms"] <= figures["p99_e2el_ms"]
    assert figures["p99_e2el_ms"] <= 1000 * figures["duration"]
