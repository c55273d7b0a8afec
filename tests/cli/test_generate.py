import gc
import json
import sys
import tracemalloc

import pytest

from stepgraph.cli.inputs.input_file import open_input
from tests.engines import complete, greedy

PROMPTS = ["The tide", "Un café, 潮 🌊", "  indented\u2028still one line"]
JSON_LINES = [json.dumps({"prompt": x, "id": i}, ensure_ascii=False) for i, x in enumerate(PROMPTS)]
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


def test_prompts_as_arguments(command, llm):
    status, records, errors = command("--temperature", 0, "--logprobs", 1, *PROMPTS)
    assert status == 0
    assert "stepgraph: 3 rows, " in errors
    for prompt, record in zip(PROMPTS, records, strict=True):
        expected, (got,) = complete(llm, prompt, greedy(4, ignore_eos=False)), record["outputs"]
        assert (record["prompt"], got["text"]) == (prompt, expected.text)
        assert [position[0]["token_id"] for position in got["logprobs"]] == expected.token_ids


@pytest.mark.parametrize("lines", [PROMPTS, JSON_LINES], ids=["text", "jsonl"])
def test_however_a_file_was_saved_the_results_are_the_same(command, tmp_path, lines):
    path, text = tmp_path / "prompts", "\n".join(lines) + "\n"
    path.write_bytes(text.encode())
    _, clean, _ = command("-i", path)
    assert [record["prompt"] for record in clean] == PROMPTS
    for name, save in SAVED_AS.items():
        path.write_bytes(save(text))
        assert command("-i", path)[:2] == (0, clean), name


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("document", [["a", "b"], [{"prompt": "a"}]], ids=["strings", "objects"])
def test_a_json_array_is_its_elements_unless_text_is_asked_for(command, tmp_path, document, indent):
    path, text = tmp_path / "prompts", json.dumps(document, indent=indent)
    path.write_text(text)
    status, records, _ = command("-i", path)
    assert (status, [record["prompt"] for record in records]) == (0, ["a", "b"][: len(document)])
    _, records, _ = command("-i", path, "--format", "text")
    assert [record["prompt"] for record in records] == text.split("\n")


def test_text_may_start_like_a_json_array(command, tmp_path):
    (tmp_path / "prompts").write_text('["b", "a"] sorted is')
    assert command("-i", tmp_path / "prompts")[1][0]["prompt"] == '["b", "a"] sorted is'


def test_a_line_may_be_a_chat_and_have_its_own_parameters(command, tmp_path):
    lines = [
        {"messages": [{"role": "user", "content": "Hi"}], "n": 2},
        {"prompt": "Hi", "structured_outputs": {"choice": ["no"]}},
        {"prompt_token_ids": [4], "max_tokens": 1.0, "top_k": None, "answer": "B"},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    _, (chat, choice, tokens), _ = command("-i", tmp_path / "in.jsonl", "--chat")
    assert chat["prompt"] == choice["prompt"] == "<s>[user] Hi\n[assistant]"
    assert (len(chat["outputs"]), choice["outputs"][0]["text"]) == (2, "no")
    assert len(tokens["outputs"][0]["token_ids"]) == 1
    assert tokens["extra"] == {"answer": "B"}


def test_after_two_dashes_everything_is_a_prompt(command):
    assert [x["prompt"] for x in command("a", "--", "-5 and", "--n")[1]] == ["a", "-5 and", "--n"]


def test_bad_lines_are_reported_by_number_and_the_rest_run(command, tmp_path):
    bad = {
        b'{"prompt": "a"': "it is not JSON",
        b"[1]": "it must be one JSON object",
        b'{"prompt": "caf\xe9"}': "character 16 cannot be decoded",
        b'{"text": "a"}': "it needs exactly one of prompt",
        b'{"prompt": "a", "temprature": 1}': "'temprature' is not a field",
        b'{"prompt": "a", "max_new_tokens": 1}': "'max_new_tokens' is not supported; use",
        b'{"prompt": "a", "top_p": 7}': "top_p must be",
        b'{"prompt": "\\ud800", "id": "\\ud800"}': "the prompt has a lone surrogate",
        b'{"prompt_token_ids": [9999]}': "an id in prompt_token_ids",
        b"[" * 10**5: "it is nested too deeply",
        b"x" * (2**24 + 9): "it is longer than",
    }
    (tmp_path / "in.jsonl").write_bytes(b"\n".join([b"", *bad, b'{"prompt": "good"}']))
    status, records, errors = command("-i", tmp_path / "in.jsonl")
    assert status == 1
    assert ["error" in record for record in records] == [True] * len(bad) + [False]
    for number, message in enumerate(bad.values(), 2):
        assert f"line {number}: {message}" in errors


def test_memory_does_not_grow_with_the_number_of_prompts(llm, tmp_path):
    (tmp_path / "in.txt").write_text("boat\n" * 600)
    sizes = []
    with open_input(tmp_path / "in.txt", None, None, ["prompt"]) as source:
        jobs = ((row.fields(), greedy(1)) for row in source.rows)
        tracemalloc.start()
        for count, _ in enumerate(llm.generate_unordered(jobs)):
            if count in (100, 500):
                gc.collect()
                sys._clear_type_cache()  # it keeps thousands of attribute names that torch looks up
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 400 * 100
