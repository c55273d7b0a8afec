"""Timing one engine in a process of its own, whose Python may be another than this one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def figures_from(python: str, module: str, arguments: list[str], engine: str) -> dict[str, Any]:
    """The line of JSON that the module prints, whose first key is "engine"."""
    process = subprocess.run(
        [python, "-m", module, *arguments],
        cwd=Path(__file__).parents[2],
        env={"VLLM_USE_V2_MODEL_RUNNER": "1", "VLLM_NO_USAGE_STATS": "1"} | dict(os.environ),
        stdout=subprocess.PIPE,
        text=True,
    )
    for line in process.stdout.splitlines():
        if line.startswith('{"engine"'):  # whatever the status: vLLM may abort as it exits
            return json.loads(line)
    sys.exit(f"{process.stdout}\n{engine} gave no result, and exited with {process.returncode}")
