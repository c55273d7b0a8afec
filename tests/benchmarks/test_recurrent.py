"""The commands, the suites and the kernel profile, on a hybrid and on a model without attention."""

import json

import pytest

from stepgraph.benchmarks.floor import decode_step_bytes
from stepgraph.cli.main import main
from tests.benchmarks.arguments import SMALL
from tests.benchmarks.test_plugin import ISOLATED, PLUGINS, PYTEST, SIZES, SUITES
from tests.engines import run_python, small_llm

pytestmark = [pytest.mark.usefixtures("small_probe"), pytest.mark.slow]
each_kind = pytest.mark.parametrize("name", ["qwen3.5", "mamba"])


def step_bytes(folder, *sizes):
    with small_llm(folder, enforce_eager=True) as llm:
        return decode_step_bytes(llm, *sizes)


@each_kind
def test_latency_and_throughput(checkpoint, tmp_path, name):
    def results(line):
        path = tmp_path / "results.json"
        own = ["--model", str(checkpoint(name)), "--engine", json.dumps(SMALL)]
        assert main(["bench", *line.split(), *own, "--output-json", str(path)]) == 0
        return json.loads(path.read_text())

    lengths = "--input-len 20 --output-len 2"
    latency = results(f"latency {lengths} --batch-size 3 --n 2 --num-iters-warmup 0 --num-iters 1")
    weights, token_bytes, state = step_bytes(checkpoint(name), 1, 1)
    assert latency["floor_bytes"] == 2 * weights + 3 * (20 + 2) * token_bytes + 3 * 2 * state
    assert results(f"throughput {lengths} --num-prompts 3")["total_num_tokens"] == 3 * 22


@each_kind
def test_the_suites(checkpoint, tmp_path, name):
    options = [f"--stepgraph-model={checkpoint(name)}", f"--stepgraph-engine={json.dumps(SMALL)}"]
    options += ["--benchmark-min-rounds=1", "--benchmark-json=out", "-rs"]
    options += ["-k", "not startup and (not sampler or everything-peaked)"]
    output, _ = run_python(PYTEST, tmp_path, *PLUGINS, *SUITES, *SIZES, *options, **ISOLATED)
    assert "status 0" in output, output
    results = {x["group"]: x for x in json.loads((tmp_path / "out").read_text())["benchmarks"]}
    assert len(results) == 6
    info = results["decode"]["extra_info"]
    assert info["floor_bytes"] == sum(step_bytes(checkpoint(name), 2, info["mean_context"]))


@pytest.mark.parametrize(
    ("name", "operations"),
    [("qwen3.5", ("linear_attention",)), ("mamba", ("causal_conv", "selective_scan"))],
)
def test_a_dump_gives_each_recurrent_operation_its_floor(checkpoint, tmp_path, name, operations):
    sizes = {key: x for key, x in SMALL.items() if key != "compilation_config"}
    options = ["--engine", json.dumps(sizes), "--profile", "--batch-size", "2", "--context", "40"]
    assert main(["inspect", str(checkpoint(name)), *options, "-o", str(tmp_path)]) == 0
    profile = json.loads((tmp_path / "report.json").read_text())["profile"]

    def floor_bytes(*names):
        prefixes = tuple(f"stepgraph::{x}" for x in names)
        rows = [row for row in profile["kernels"] if row["operation"].startswith(prefixes)]
        microseconds = sum(row["floor_microseconds"] or 0 for row in rows)
        return round(microseconds * profile["bytes_per_second"] / 1e6)

    expected = step_bytes(checkpoint(name), 2, 40)
    assert all(map(floor_bytes, operations))
    assert floor_bytes(*operations) == expected.recurrent_state
    assert floor_bytes("attention") == expected.kv_cache
