"""A row's fields are applied or refused, and its other columns ride along."""

import csv
import json

import duckdb
import pytest

from stepgraph.cli.columns import Columns
from stepgraph.cli.inputs.input_file import open_input
from stepgraph.runtime.multimodal.sources import read_encoded
from tests.engines import complete, greedy

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"tide": {"enum": ["high", "low"]}},
    "required": ["tide"],
    "additionalProperties": False,
}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}


def lengths(records):
    return [x.get("error") or len(x["outputs"][0]["token_ids"]) for x in records]


def test_a_field_counts_in_any_spelling_and_nested(rows):
    spellings = [
        {"MAX_TOKENS": 2},
        {"Max Tokens": "2"},
        {"maxTokens": 2.0},
        {"max_completion_tokens": 2, "max_tokens": 9},
        {"sampling_params": {"Max_Tokens": 2, "top_k": None}},
        {"Sampling_Params": '{"max_tokens": 2}'},
        {"extra_body": {"max_tokens": 2}},
    ]
    records = rows([{"Prompt": "Hi", "ignore_eos": True} | x for x in spellings])
    assert lengths(records) == [2] * len(spellings)
    assert not any("extra" in record for record in records)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": 2, "MAX_TOKENS": 3}, "it sets max_tokens twice"),
        ({"extra_args": {"a": 1}, "vllm_xargs": {"b": 2}}, "it sets extra_args twice"),
        ({"Temprature": 1}, "'Temprature' is not a field"),
        ({"sampling_params": {"topic": 1}}, "'topic' is not a field"),
        ({"sampling_params": [1]}, "sampling_params must be"),
        ({"temperature": "0,7"}, "temperature must be"),
        ({"Guided_JSON": {}}, "'guided_json' is not supported"),
        ({"tool_choice": "required"}, "tool_choice is for chats, so it needs messages or --chat"),
        ({"use_beam_search": True}, "only Python has beam search"),
        ({"echo": True}, "'echo' is not supported"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"response_format": {"type": "xml"}}, "the type of response_format"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "its type must be"),
        ({"chat_template_kwargs": {"a": 1}}, "a is for chats"),
        ({"multi_modal_data": {"image": "a.png"}}, "this model takes only text"),
        ({"lora_request": "adapter"}, "enable_lora"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_field_that_cannot_be_applied_is_refused(rows, fields, message):
    bad, good = rows([{"prompt": "Hi"} | fields, {"prompt": "Hi", "echo": False}])
    assert message in bad["error"]
    assert "error" not in good


def test_the_users_columns_ride_along(rows):
    own = {"url": "a", "model": "b", "metadata": {"n": 9}, "custom_id": 1, "body": "c", "user": ""}
    own |= {"priority": "high", "prediction": 1, "document": "d", "temperature": 31, "speed": 2}
    kept = "--keep-column", "Temperature"
    (record,) = rows([{"prompt": "Hi", "ID": 7} | own], *kept)
    assert (record["id"], record["extra"]) == (7, own)
    assert record["outputs"] == rows([{"prompt": "Hi"}])[0]["outputs"]


def test_a_column_without_a_name_rides_along(rows):
    (record,) = rows([{"": 7, "prompt": "Hi"}])
    assert record["extra"] == {"": 7}


def test_a_response_format_gives_a_parsed_answer_unless_it_is_cut_short(rows):
    given = {"messages": HI, "response_format": RESPONSE_FORMAT}
    whole, cut = rows([given | {"max_tokens": 200}, given])
    assert whole["outputs"][0]["json"] in ({"tide": "high"}, {"tide": "low"})
    assert "json" not in cut["outputs"][0]


def test_a_chats_options_reach_its_template(rows):
    template = "{{ mood }}/{{ messages[0].content }}/{{ add_generation_prompt }}"
    options = {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}
    (record,) = rows([{"messages": HI, "add_generation_prompt": False} | options])
    assert (record["prompt"], record["messages"]) == ("calm/Hi/False", HI)


def test_a_csv_gives_the_results_of_the_same_rows_as_json_lines(command, rows, tmp_path):
    table = [
        {"id": "1", "prompt": 'Two\nlines, "quoted"', "max_tokens": 2, "topic": "007"},
        {"id": "2", "prompt": "12", "stop": ["e", "a"], "ignore_eos": True, "topic": "x"},
        {"id": "3", "messages": HI, "response_format": RESPONSE_FORMAT, "topic": "y"},
    ]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list({x: 0 for row in table for x in row}), delimiter=";")
        writer.writeheader()
        for row in table:
            writer.writerow({k: x if isinstance(x, str) else json.dumps(x) for k, x in row.items()})
    status, records, _ = command("-i", tmp_path / "in.csv")
    assert status == 0
    for ours, expected in zip(records, rows(table), strict=True):
        for key in ("id", "prompt", "outputs", "extra"):
            assert ours[key] == expected[key]


def test_cells_that_look_like_lists_or_nulls(command, tmp_path):
    cells = ["\"['e', 'a']\",", "[END],", "[],null"]
    lines = ["prompt,ignore_eos,stop,max_tokens", *(f"Hi,TRUE,{x}" for x in cells)]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    refused, *others = lengths(command("-i", tmp_path / "in.csv")[1])
    assert ("a list in JSON" in refused, others) == (True, [4, 4])


def test_images_come_from_parquet_as_datasets_stores_them(tmp_path):
    picture = b"\x89PNG\xff"
    query = "COPY (SELECT 'Hi' AS prompt, {'image': {'bytes': ?, 'path': 'a'}} AS multi_modal_data)"
    duckdb.connect().execute(f"{query} TO '{tmp_path}/in.parquet'", [picture])
    with open_input(tmp_path / "in.parquet", None, None, ["prompt"]) as source:
        cells = next(source.rows).fields()
    (message,) = Columns(chat=True).fields(cells, cells, has_text_cells=False)["messages"]
    assert read_encoded(message["content"][0]["image"])[0] == picture


def test_column_picks_the_prompt(rows):
    given = [{"Question": "Hi", "prompt": "mine"}, {"question": HI}, {"question": None}, {"q": "a"}]
    text, chat, empty, missing = rows(given, "--column", "question")
    assert (text["prompt"], text["extra"]) == ("Hi", {"prompt": "mine"})
    assert chat["messages"] == HI
    assert "'question' is empty" in empty["error"]
    assert "it needs one column 'question', and has 'q'" in missing["error"]


def test_a_header_is_found_by_a_name_that_case_folding_changes(command, tmp_path):
    (tmp_path / "in.csv").write_text("id,Straße\n1,Hi\n", encoding="utf-8")
    status, records, _ = command("-i", tmp_path / "in.csv", "--column", "Straße")
    assert (status, [record["prompt"] for record in records]) == (0, ["Hi"])


def test_a_templates_values_stay_text(rows):
    row = {"text": "{n} {0.__class__} {{ 1 }}", "n": 3, "a.b": None}
    (record,) = rows([row], "--template", "{{{TEXT}}} x{n}{a.b}", "--system", "Be {n}.")
    system, user = record["messages"]
    assert system == {"role": "system", "content": "Be {n}."}
    assert user == {"role": "user", "content": "{{n} {0.__class__} {{ 1 }}} x3"}
    assert (record["extra"], len(record["outputs"])) == (row, 1)


@pytest.mark.parametrize("template", ["no column", "{}", "{a!r}", '{"key": 1}', "{a"])
def test_a_bad_template_is_refused(command, template):
    status, _, errors = command("a", "--template", template)
    assert status == 2
    assert errors.startswith("stepgraph: --template")


def test_a_rows_own_system_message_wins(rows):
    own = [{"role": "system", "content": "Mine."}, *HI]
    assert rows([{"messages": own}], "--system", "Ours.")[0]["messages"] == own


def test_a_chat_without_a_limit_runs_to_its_end(command, rows, llm):
    given = [{"messages": HI}, {"prompt": "Hi"}, {"messages": HI, "max_tokens": 20}]
    options = "--sampling", '{"ignore_eos": true}', "--temperature", 0
    chat, text, limited = rows(given, *options, max_tokens=None)
    assert lengths([chat, text, limited]) == [llm.max_model_len - chat["prompt_tokens"], 16, 20]
    assert text["outputs"][0]["text"] == complete(llm, "Hi", greedy(16)).text
