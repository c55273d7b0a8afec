import contextlib
import json

import pytest

from stepgraph.cli import generate
from stepgraph.cli.main import main


def by_index(text):
    return sorted(map(json.loads, text.split("\n")[:-1]), key=lambda record: record["index"])


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def command(llm, tiny, monkeypatch, capfd):
    """Runs it on the shared engine. Returns its status, its results by index, and its errors."""
    monkeypatch.setattr(generate, "load", lambda config: contextlib.nullcontext(llm))

    def run(*arguments, model=tiny, max_tokens=4):
        limit = ["--max-tokens", max_tokens] if max_tokens else []
        status = main(["generate", *map(str, [model, *limit, *arguments])])
        printed = capfd.readouterr()
        return status, by_index(printed.out), printed.err

    return run


@pytest.fixture
def rows(command, tmp_path):
    """Runs it on these rows as JSON Lines. Returns its results by index."""

    def run(given, *arguments, **options):
        return command("-i", write_rows(tmp_path / "rows.jsonl", given), *arguments, **options)[1]

    return run
