import argparse
import json
import os
import random
from pathlib import Path

import duckdb
import pytest

from stepgraph.cli import export
from stepgraph.cli.export import check_target, export_parquet

VERSION_1 = Path(__file__).parent / "version-1" / "results.jsonl"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital?"}]
LOGPROBS = [
    [
        {"token_id": 5, "logprob": -0.30000001192092896, "rank": 1, "decoded_token": "Par"},
        {"token_id": 6, "logprob": None, "rank": None, "decoded_token": None},
    ]
]
AWKWARD = [
    *(1, "1", 0.3, True, None, "", "null", {}, [], [{}, 1], {"a": {}}, 10**40, -(2**63) - 1),
    *("\ud800", "\\\udc00", "a\0b", "潮 🌊\u2028", {"a": 1, "A": 2, "": 3, "index": 4, "'\"*": 5}),
    json.loads("[" * 500 + "]" * 500),
]


def output(text="Paris", **fields):
    return {
        "text": text,
        "token_ids": [5, 6],
        "finish_reason": "stop",
        "stop_reason": None,
    } | fields


def result(index, **fields):
    answer = {} if "error" in fields else {"prompt": "Capital?", "outputs": [output()]}
    return {"version": 2, "job": 7, "index": index, "checksum": 1} | answer | fields


def line(record):
    return (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def read(path):
    with path.open("rb") as file, duckdb.connect() as connection:
        table = connection.read_parquet(f"/dev/fd/{file.fileno()}")
        return [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]


@pytest.fixture
def exported(tmp_path):
    """Exports records, or lines as bytes. Returns the Parquet file."""

    def run(records, name="out.parquet"):
        results = tmp_path / "results.jsonl"
        results.write_bytes(b"".join(r if isinstance(r, bytes) else line(r) for r in records))
        export_parquet(results, tmp_path / name)
        return tmp_path / name

    return run


@pytest.fixture
def load_dataset(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda *paths, **options: datasets.load_dataset(
        "parquet",
        data_files=list(map(str, paths)),
        split="train",
        cache_dir=str(tmp_path / "cache"),
        **options,
    )


def test_every_column(exported):
    outputs = [
        output('{"city":"Paris"}', json={"city": "Paris"}, stop_reason=2, logprobs=LOGPROBS),
        output("null", json=None, stop_reason="2", token_ids=[9]),
    ]
    fields = {"id": 4, "extra": {"topic": "maps"}, "messages": CHAT, "prompt_tokens": 11}
    [row] = read(
        exported([result(3, outputs=outputs, prompt_logprobs=[None, *LOGPROBS], **fields)])
    )
    chat = [*CHAT, {"role": "assistant", "content": '{"city":"Paris"}'}]
    assert row == {
        "index": 3,
        "id": "4",
        "extra": '{"topic": "maps"}',
        "messages": chat,
        "text": '{"city":"Paris"}',
        "json": '{"city": "Paris"}',
        "finish_reason": "stop",
        "error": None,
        "prompt_tokens": 11,
        "completion_tokens": 3,
        "prompt_text": "Capital?",
        "outputs": [
            outputs[0] | {"json": '{"city": "Paris"}', "stop_reason": None, "stop_token_id": 2},
            outputs[1] | {"json": "null", "stop_token_id": None, "logprobs": None},
        ],
        "prompt_logprobs": [None, *LOGPROBS],
        "id_json": "4",
        "messages_json": json.dumps(chat),
        "raw": None,
    }


def test_command_exports_version_1(tmp_path, capsys):
    parser = argparse.ArgumentParser()
    export.add_commands(parser.add_subparsers())
    args = parser.parse_args(["export", str(VERSION_1), str(tmp_path / "out.parquet")])
    assert not args.run(args)
    assert "wrote 4 rows" in capsys.readouterr().err
    rows = read(args.target)
    assert [row["id"] for row in rows] == ["a", "b", "c", "d"]
    assert (rows[1]["prompt_text"], rows[1]["extra"]) == ("Un café, 潮 🌊", '{"source": "menu"}')
    assert rows[2]["error"].startswith("top_p must be")
    assert rows[3]["text"] == "Jlledtabo"


def test_the_later_line_wins(exported):
    old = result(1, error="first") | {"version": 1, "job": 3}
    rows = read(exported([result(10**12), old, b"\n", result(0), result(1), result(0, error="x")]))
    assert [(row["index"], row["error"]) for row in rows] == [(0, "x"), (1, None), (10**12, None)]


@pytest.mark.parametrize(("end", "count"), [(1, 1), (30, 1), (-5, 1), (-1, 2)])
def test_a_last_line_cut_short_is_skipped(exported, end, count):
    assert len(read(exported([result(0), line(result(1, id="🌊"))[:end]]))) == count


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"version": 2, "job\n', "not JSON"),
        (b"a last line of something else", "not JSON"),
        (b"\xff\n", "not JSON"),
        (b"[1]\n", "not a result"),
        (b"[" * 100_000 + b"\n", "recursion"),
        (result(1, version=3), "format version 1 to 2"),
        (result(1, job=8), "another job"),
        (result(-1), "index"),
        (result(1, outputs=[]), "neither outputs nor an error"),
        (result(1, outputs=[None]), "an output is null"),
        (result(1, outputs=[output(text=5)]), "outputs.text is not a string"),
        (result(1, outputs=[output(token_ids=[1.5])]), "token_ids is not a 64-bit integer"),
        (result(1, outputs=[output(stop_reason=2**63)]), "stop_reason is not a 64-bit integer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_the_earlier_export_stays(exported, bad, cause):
    target = exported([result(5)])
    with pytest.raises(ValueError, match=f"line 2 of .*results.jsonl: .*{cause}"):
        exported([result(0), bad])
    assert [row["index"] for row in read(target)] == [5]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": {}}}]},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]},
        {"role": "user", "content": "Hi", "name": "Ann"},
    ],
)
def test_a_chat_with_more_than_text_is_whole_in_messages_json(exported, message):
    [row] = read(exported([result(0, messages=[message])]))
    assert row["messages"] is None
    assert json.loads(row["messages_json"]) == [message, {"role": "assistant", "content": "Paris"}]


def test_a_failed_chat_gets_no_answer(exported):
    half = result(0, messages=CHAT, error="x", outputs=[output("Pa", finish_reason="error")])
    first, second = read(exported([half, result(1, messages="Hi", error="not a list")]))
    assert (first["messages"], first["text"]) == (CHAT, "Pa")
    assert (second["messages"], second["messages_json"]) == (None, '"Hi"')


def test_raw_holds_what_the_columns_cannot(exported):
    unknown = [[LOGPROBS[0][0] | {"bytes": [80]}]]
    records = [
        result(0, outputs=[output("a\ud800\0b")]),
        result(1, later_field=1),
        result(2, prompt_logprobs=unknown),
    ]
    rows = read(exported(records))
    assert rows[0]["text"] == "a\ufffd\0b"
    assert [json.loads(row["raw"]) for row in rows] == records


def test_a_long_row(exported):
    text = "x" * 20_000_000
    assert read(exported([result(0), result(1, prompt=text)]))[1]["prompt_text"] == text


@pytest.mark.parametrize("name", ["*.parquet", "it's [a]?.gz", "s3:", "~", "a=1", "x" * 255])
def test_a_path_is_only_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    target = Path(name, name)
    assert export_parquet(VERSION_1, target) == export_parquet(VERSION_1, target) == 4
    assert len(read(target)) == 4
    assert os.listdir(name) == [name]


def test_only_an_export_is_replaced(exported, tmp_path):
    duckdb.sql("SELECT 1").write_parquet(str(tmp_path / "theirs"))
    (tmp_path / "binary").write_bytes(b"\xff" * 100)
    (tmp_path / "empty").touch()
    for name in ("theirs", "binary", "empty"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match="not an earlier export"):
            exported([result(0)], name)
        assert (tmp_path / name).read_bytes() == before
    for target in (tmp_path, tmp_path / "results.jsonl"):
        with pytest.raises(ValueError, match="not an earlier export"):
            check_target(target)
    with pytest.raises(ValueError, match="no folder"):
        check_target(tmp_path / "missing" / "out.parquet")


def test_a_newer_export_is_not_replaced(exported, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(export, "EXPORT_VERSION", 2)
        target = exported([result(0)])
    with pytest.raises(ValueError, match="format version 2"):
        check_target(target)


def test_a_link_and_permissions_stay(exported, tmp_path):
    target = exported([result(0)])
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    assert exported([result(1)], "link").is_symlink()
    assert (read(target)[0]["index"], target.stat().st_mode & 0o777) == (1, 0o600)


def test_a_failed_write_leaves_the_earlier_export(exported, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("disk full")

    target = exported([result(0)])
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        exported([result(1)])
    assert read(target)[0]["index"] == 0
    assert sorted(os.listdir(tmp_path)) == ["out.parquet", "results.jsonl"]


def test_one_schema_and_the_metadata(exported):
    parquet = pytest.importorskip("pyarrow.parquet")
    settings = {"--system": "it's 潮 \\x41"}
    jobs = [[], [result(0, error="x")], [result(0, messages=CHAT, id=1, settings=settings)]]
    empty, failed, full = (parquet.read_schema(exported(job)) for job in jobs)
    assert empty == failed == full
    assert full.metadata[b"stepgraph.export_version"] == b"1"
    assert json.loads(full.metadata[b"stepgraph.settings"]) == settings


def test_any_value_comes_back_exactly(exported, load_dataset):
    pandas = pytest.importorskip("pandas")
    extras = [{"v": value, "V": None, "text": 1} for value in AWKWARD]
    target = exported(
        result(index, id=value, extra=extras[index], outputs=[output(json=value)])
        for index, value in enumerate(AWKWARD)
    )
    for table in (pandas.read_parquet(target), load_dataset(target)):
        for column, values in (("id_json", AWKWARD), ("json", AWKWARD), ("extra", extras)):
            assert repr([json.loads(text) for text in table[column]]) == repr(values)


def test_a_late_error_and_a_failed_job_load_together(exported, load_dataset, monkeypatch):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setattr(export, "_ROW_GROUP_BYTES", 2**19)
    records = [result(index) for index in range(15_000)]
    random.Random(0).shuffle(records)
    late = exported([*records, result(15_000, error="late")])
    failed = exported([result(0, error="all")], "failed.parquet")
    assert pandas.read_parquet(late)["index"].tolist() == list(range(15_001))
    assert pandas.read_parquet(failed)["error"].tolist() == ["all"]
    assert load_dataset(failed, late)[:]["error"] == ["all", *[None] * 15_000, "late"]


def test_no_rows(exported, load_dataset):
    pandas = pytest.importorskip("pandas")
    target = exported([])
    assert pandas.read_parquet(target).shape == (0, 16)
    assert list(load_dataset(target, streaming=True)) == []


def test_the_users_columns_and_the_answers_fields(exported, load_dataset):
    pandas = pytest.importorskip("pandas")
    answered = result(1, extra={"topic": "maps"}, outputs=[output(json={"city": "Paris"})])
    target = exported([result(0, extra={"topic": "tides"}, error="x"), answered])

    table = pandas.read_parquet(target).dropna(subset="json")
    fields = pandas.DataFrame(json.loads(r.extra) | json.loads(r.json) for r in table.itertuples())
    assert fields.to_dict("records") == [{"topic": "maps", "city": "Paris"}]

    dataset = load_dataset(target).filter(lambda row: row["json"] is not None)
    [row] = dataset.map(lambda row: json.loads(row["extra"]) | json.loads(row["json"]))
    assert (row["topic"], row["city"]) == ("maps", "Paris")


@pytest.mark.slow
def test_trl_takes_it_as_a_conversation(exported, load_dataset):
    data_utils = pytest.importorskip("trl.data_utils")
    [row] = load_dataset(exported([result(0, messages=CHAT)]))
    assert data_utils.is_conversational(row)
    assert not row.keys() & {"prompt", "completion"}
