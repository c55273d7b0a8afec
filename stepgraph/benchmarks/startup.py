"""Timing a new process, from its start to its first output."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from stepgraph.benchmarks.prompts import Prompt
from stepgraph.config import EngineConfig
from stepgraph.lora.request import LoRARequest
from stepgraph.runtime.executors.worker_setup import RegisteredCode


class StartupTimes(NamedTuple):
    """Seconds from the start of the process."""

    first_output: float
    ready: float
    """Until `LLM.warmup` has compiled every kernel and captured every graph too."""


def time_startup(
    config: EngineConfig, prompt: Prompt, loras: Sequence[LoRARequest]
) -> StartupTimes:
    with tempfile.TemporaryDirectory() as folder:
        # A file, because the model's code and its libraries may print.
        report = Path(folder, "times.json")
        code = RegisteredCode.needed_by(config)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        job = cloudpickle.dumps((config, code, prompt, loras[0] if loras else None))
        command = [sys.executable, "-m", "stepgraph.benchmarks.startup_process", str(report)]
        started = time.time()  # the clock that both processes share
        process = subprocess.run(command, input=job, capture_output=True, env=environment)
        if process.returncode:
            errors = process.stderr.decode(errors="replace")[-4000:]
            raise RuntimeError(f"the timed process exited with {process.returncode}:\n{errors}")
        first_output, ready = json.loads(report.read_text())
    return StartupTimes(first_output - started, ready - started)
