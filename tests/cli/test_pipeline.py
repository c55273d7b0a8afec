"""The first section of docs/command-line.md, with a kill and a corrected row on the way."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import pytest

from tests.engines import ROOT

pytestmark = pytest.mark.slow
SMALL_ENGINE = (
    """--engine '{"max_num_seqs":2,"compilation_config":0,"num_gpu_blocks_override":64}'"""
)


def test_a_csv_of_questions_becomes_a_data_set(tiny, tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    datasets = pytest.importorskip("datasets")
    section = (ROOT / "docs/command-line.md").read_text().split("\n## ")[1]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
    definition, check, start, resume, retry = blocks["sh"].splitlines()
    definition = re.sub(r"HuggingFaceTB/\S+", str(tiny), definition)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def launch(line):
        program = f'stepgraph() {{ exec "{sys.executable}" -m stepgraph "$@" {SMALL_ENGINE}; }}'
        script = "\n".join([program, definition, line])
        return subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE, text=True)

    more = "".join(f"{n},boats,Is boat {n} red?\n" for n in range(5, 201))
    Path("questions.csv").write_text(blocks["csv"] + "4,sea,Is salt, then, wet?\n" + more)
    Path("answer.json").write_text(blocks["json"])
    checking = launch(check)
    assert checking.communicate()[0].startswith("line 5: the header has 3 cells")
    assert checking.returncode == 1

    job, results = launch(start), Path("answers.parquet.results.jsonl")
    while job.poll() is None and not (results.exists() and results.stat().st_size > 9000):
        time.sleep(0.01)
    job.kill()
    assert job.wait() == -signal.SIGKILL
    assert launch(resume).wait() == 1
    Path("questions.csv").write_text(blocks["csv"] + '4,sea,"Is salt, then, wet?"\n' + more)
    assert launch(retry).wait() == 0

    names = {}
    exec(blocks["python"], names)
    assert list(names["answers"].topic) == ["sea", "food", "sky", "sea"] + ["boats"] * 196
    files = {"data_files": "answers.parquet", "cache_dir": str(tmp_path / "cache")}
    rows = datasets.load_dataset("parquet", split="train", **files)
    assert list(rows["id"]) == [str(n) for n in range(1, 201)]
    assert rows[3]["messages"][0] == {"role": "user", "content": "Is salt, then, wet?"}
    for answer in rows["json"]:
        jsonschema.validate(json.loads(answer), json.loads(blocks["json"]))
