import contextlib
import json

import pytest

from stepgraph.cli import generate
from stepgraph.cli.main import main


def by_index(text):
    return sorted(map(json.loads, text.split("\n")[:-1]), key=lambda record: record["index"])


@pytest.fixture
def command(llm, tiny, monkeypatch, capfd):
    """Runs it on the shared engine. Returns its status, its results by index, and its errors."""
    monkeypatch.setattr(generate, "load", lambda config: contextlib.nullcontext(llm))

    def run(*arguments, model=tiny):
        status = main(["generate", str(model), "--max-tokens", "4", *map(str, arguments)])
        printed = capfd.readouterr()
        return status, by_index(printed.out), printed.err

    return run
