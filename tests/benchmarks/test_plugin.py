"""The plugin and the suites, in pytest runs of their own."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.benchmarks.arguments import SMALL
from tests.engines import ROOT, run_python

SUITES = ["--pyargs", "stepgraph.benchmarks.suites"]
SIZES = ["--stepgraph-batch-sizes=2,9", "--stepgraph-contexts=8", "--stepgraph-prefix-lens=16"]
PLUGINS = ["-p", "pytest_stepgraph", "-p", "pytest_benchmark.plugin"]
# Other installed plugins would slow each start, and xdist's variable turns benchmarks off.
ISOLATED = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_XDIST_WORKER": None}

PYTEST = """
    import os, sys, pytest
    os.chdir(sys.argv[1])
    print("status", int(pytest.main(sys.argv[2:])))
    print("imported", sorted({"stepgraph", "torch", "numpy"} & sys.modules.keys()))
"""
SAVE_AND_COMPARE = """
    import json, os, pathlib, sys, pytest
    from pytest_benchmark.session import PerformanceRegression
    from stepgraph.benchmarks import floor
    floor._CPU_PROBE_BYTES = 2**22
    os.chdir(sys.argv[1])
    options = sys.argv[2:]
    suites = "stepgraph.benchmarks.suites"
    chosen = "not startup and (not sampler or everything-peaked)"
    assert pytest.main([*options, "--pyargs", suites, "-k", chosen, "--benchmark-autosave"]) == 0

    (path,) = pathlib.Path(".benchmarks").glob("*/*.json")
    original = path.read_text()
    for baseline in (1e9, 1e-12):  # no real time is near either
        saved = json.loads(original)
        for result in saved["benchmarks"]:
            result["stats"]["median"] = baseline
        path.write_text(json.dumps(saved))
        compare = ["--benchmark-compare", "--benchmark-compare-fail=median:5%"]
        try:
            status = int(pytest.main([*options, "--pyargs", suites + ".test_decode", *compare]))
        except PerformanceRegression:
            status = "regression"
        print(f"against {baseline}: {status}")
    path.write_text(original)
"""


def documented_test():
    page = (ROOT / "docs/benchmarks.md").read_text()
    return re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]


def test_other_runs_import_nothing_and_need_no_pytest_benchmark(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "def test_plain(): pass\ndef test_timed(stepgraph_benchmark): pass\n"
    )
    output, _ = run_python(PYTEST, tmp_path, "-p", "pytest_stepgraph", **ISOLATED)
    assert "1 passed, 1 error" in output
    assert "stepgraph_benchmark needs pytest-benchmark" in output
    assert "imported []" in output


@pytest.mark.slow
def test_the_suites_save_results_and_catch_a_regression(tiny, tmp_path):
    engine = [f"--stepgraph-model={tiny}", f"--stepgraph-engine={json.dumps(SMALL)}"]
    options = [*PLUGINS, *engine, *SIZES, "--benchmark-min-rounds=1", "-rs"]
    output, _ = run_python(SAVE_AND_COMPARE, tmp_path, *options, **ISOLATED)
    assert "against 1000000000.0: 0" in output
    assert "against 1e-12: regression" in output
    assert "a batch of 9 is more than max_num_seqs=8" in output
    assert "of the memory floor" in output

    (path,) = tmp_path.glob(".benchmarks/*/*.json")
    results = {x["group"]: x for x in json.loads(path.read_text())["benchmarks"]}
    assert results.keys() == {
        "decode",
        "first_token",
        "input_preparation",
        "sampler",
        "shared_prefix_decode",
        "shared_prefix_first_token",
    }
    info = results["decode"]["extra_info"]
    assert info["floor_share"] == info["floor_seconds"] / results["decode"]["stats"]["median"]
    assert info["engine_arguments"]["max_num_seqs"] == 8
    assert info["device"] and info["versions"]["torch"]


@pytest.mark.slow
@pytest.mark.network
def test_an_installed_copy_has_the_suites_and_runs_the_documented_test(tiny, tmp_path):
    project, site, work = tmp_path / "project", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "stepgraph", project / "stepgraph")
    for name in ("pyproject.toml", "README.md", "pytest_stepgraph.py"):
        shutil.copy(ROOT / name, project)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, project]
    subprocess.run(install, check=True, capture_output=True)
    work.mkdir()
    (work / "test_mine.py").write_text(documented_test())

    def results_of(*arguments):
        engine = SMALL | {"max_model_len": 2048, "hf_overrides": {"max_position_embeddings": 2048}}
        options = [f"--stepgraph-model={tiny}", f"--stepgraph-engine={json.dumps(engine)}"]
        variables = os.environ | {"PYTHONPATH": str(site)}
        variables.pop("PYTEST_XDIST_WORKER", None)
        command = [sys.executable, "-m", "pytest", *arguments, *options, "--benchmark-json=out"]
        process = subprocess.run(command, cwd=work, env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return json.loads((work / "out").read_text())["benchmarks"]

    (mine,) = results_of("test_mine.py")
    assert mine["extra_info"]["engine_arguments"]["kv_cache_dtype"] == "fp8"  # its marker's
    names = [x["name"] for x in results_of(*SUITES, *SIZES, "-k", "test_first_token or cold")]
    assert names == ["test_first_token[context=8]", "test_startup[cold]"]
