"""The whole life of a short process. `extra_info` has its times to first output and to ready."""

import json
import os
import subprocess
import sys

import pytest

from bench.checkpoints import SHAPES, random_checkpoint


@pytest.mark.parametrize("arguments", [["-c", "import stepgraph"], ["-m", "stepgraph", "--help"]])
def test_without_torch(benchmark, arguments):
    benchmark.pedantic(subprocess.check_output, ([sys.executable, *arguments],), rounds=5)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_start_warm_up_and_exit(benchmark, shape, cache, warm):
    def start():
        command = [sys.executable, "-m", "bench.measure", "stepgraph", shape, "--only"]
        variables = os.environ | {"STEPGRAPH_CACHE_DIR": str(cache)}
        return json.loads(subprocess.check_output(command, env=variables, cwd=SHAPES.parents[1]))

    random_checkpoint(shape)
    if warm and not any(cache.iterdir()):
        start()
    result = benchmark.pedantic(start, rounds=1)
    benchmark.extra_info |= {name: result[name] for name in ("start_s", "ready_s")}
