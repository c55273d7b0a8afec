"""`--check`, `--retry-failed`, and what a job says when it ends or is interrupted."""

import json
import shutil

import pytest

from stepgraph.cli.job_settings import JobSettings
from stepgraph.cli.main import main
from stepgraph.cli.result_file import ResultFile
from tests.cli.conftest import by_index, write_rows
from tests.cli.test_columns import HI

GOOD = [{"prompt": f"boat {n}", "ignore_eos": True} for n in range(6)]
BAD = [row | {"top_p": 7} if n % 2 else row for n, row in enumerate(GOOD)]


@pytest.fixture
def files(command, tmp_path):
    """The arguments of a job in which three rows have failed."""
    arguments = "-i", write_rows(tmp_path / "in.jsonl", BAD), "-o", tmp_path / "out.jsonl"
    status, _, errors = command(*arguments)
    assert status == 1
    assert "12 output tokens, 3 failed, 3 answers cut short by max_tokens" in errors
    assert "--retry-failed" in errors
    return arguments


def interrupt_after(monkeypatch, count):
    write, written = ResultFile.write, []

    def write_and_interrupt(*arguments):
        written.append(write(*arguments))
        if len(written) == count:
            raise KeyboardInterrupt

    monkeypatch.setattr(ResultFile, "write", write_and_interrupt)


def test_corrected_rows_run_again_and_leave_one_line_each(command, rows, files):
    _, source, _, output = files
    output.chmod(0o600)
    write_rows(source, [*GOOD[:5], BAD[5]])
    assert "it had failed, and --retry-failed runs it" in command(*files, "--resume")[2]

    status, _, errors = command(*files, "--retry-failed")
    assert status == 1
    assert "3/6" in errors  # where the bar starts
    assert "6 rows" in errors and "1 failed" in errors
    write_rows(source, GOOD)
    assert command(*files, "--retry-failed")[0] == 0
    assert by_index(output.read_text()) == rows(GOOD)
    assert output.stat().st_mode & 0o777 == 0o600


def test_a_row_with_a_result_may_not_change(command, files):
    write_rows(files[1], [{"prompt": "other"}, *GOOD[1:]])
    before = files[3].read_bytes()
    status, _, errors = command(*files, "--retry-failed")
    assert (status, files[3].read_bytes()) == (2, before)
    assert "line 1 is not the prompt" in errors


@pytest.mark.parametrize("count", [1, 3])
def test_a_retry_that_is_stopped_loses_nothing(command, rows, files, monkeypatch, count):
    _, source, _, output = files
    before = output.read_bytes()
    write_rows(source, GOOD)
    with monkeypatch.context() as patch:
        interrupt_after(patch, count)
        status, _, errors = command(*files, "--retry-failed")
    assert status == 130
    assert f"saved in {output}; the same command with --retry-failed goes on" in errors
    assert output.read_bytes().startswith(before)

    output.write_bytes(output.read_bytes() + before[:30])  # as a kill leaves it
    assert command(*files, "--retry-failed")[0] == 0
    assert by_index(output.read_text()) == rows(GOOD)


def test_an_interrupted_job_says_what_it_saved(command, tmp_path, monkeypatch):
    interrupt_after(monkeypatch, 2)
    _, _, errors = command("a", "b", "c", "-o", tmp_path / "out.parquet")
    assert f"2 rows saved in {tmp_path}/out.parquet.results.jsonl" in errors
    assert not (tmp_path / "out.parquet").exists()


def test_a_resumed_job_keeps_the_limit_that_it_began_with(command, tmp_path):
    row = {"messages": HI, "ignore_eos": True}
    source, output = write_rows(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl"
    command("-i", source, "-o", output, max_tokens=None)
    (record,) = by_index(output.read_text())
    del record["settings"]["chat.max_tokens"]
    older = record | {"job": JobSettings(record["settings"], 0, False).checksum}

    write_rows(source, [row, row])
    for begun, is_limited in ((output.read_text(), False), (json.dumps(older) + "\n", True)):
        output.write_text(begun)
        assert command("-i", source, "-o", output, "--resume", max_tokens=None)[0] == 0
        length = len(by_index(output.read_text())[1]["outputs"][0]["token_ids"])
        assert (length == 16) == is_limited


def test_a_retry_may_keep_a_column_or_mend_an_option_that_failed_every_row(command, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [GOOD[0], GOOD[1] | {"temperature": "warm"}])
    files = "-i", source, "-o", tmp_path / "out.jsonl"
    assert command(*files, "--sampling", '{"structured_outputs": {"regex": "("}}')[0] == 1
    assert command(*files, "--resume")[0] == 2
    assert "1 failed" in command(*files, "--retry-failed")[2]
    assert command(*files, "--retry-failed", "--keep-column", "temperature")[0] == 0
    assert [x.get("extra") for x in by_index(files[3].read_text())] == [
        None,
        {"temperature": "warm"},
    ]


def test_options_for_columns_stop_a_resume(command, files):
    assert "--system was not set" in command(*files, "--resume", "--system", "Hi")[2]
    assert "--template was not set" in command(*files, "--resume", "--template", "{prompt}")[2]


def test_check_reports_what_the_job_would_without_weights(command, tiny, tmp_path, capfd):
    given = [
        *BAD[:2],
        {"prompt": "boat " * 999},
        {"prompt_token_ids": [9999]},
        {"messages": HI, "structured_outputs": {"regex": "("}},
        {"messages": [{"content": "Hi"}]},
        {"messages": HI},
    ]
    source = write_rows(tmp_path / "in.jsonl", given)
    records = command("-i", source)[1]
    expected = [f"line {x['index'] + 1}: {x['error']}\n" for x in records if "error" in x]
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safet*"))

    arguments = "generate", model, "--max-tokens", 4, "-i", source, "-o", tmp_path / "out.jsonl"
    assert main([*map(str, arguments), "--check"]) == 1
    printed = capfd.readouterr()
    assert printed.out == "".join(expected)
    assert "7 rows" in printed.err and "5 bad" in printed.err
    assert not (tmp_path / "out.jsonl").exists()
