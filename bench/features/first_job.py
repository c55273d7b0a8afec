"""Seconds from the start of a process to the last of 1,000 chats, on a cold cache and a warm one.

python -m bench.features.first_job HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from bench.batch_files.batch_job import questions

# A program of its own, so that it imports only what a user's would.
_JOB = """
import json, sys, time
from stepgraph import LLM, SamplingParams

times = {"import": time.time()}
llm = LLM(sys.argv[1])
times["LLM()"] = time.time()
chats = [[{"role": "user", "content": text}] for text in json.load(sys.stdin)]
fields = {"title": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}}
schema = {"type": "object", "properties": fields, "required": list(fields)}
for name, outputs in (("chats", None), ("JSON", {"json": schema})):
    for turn in ("first", "second"):
        params = SamplingParams(temperature=0.7, max_tokens=128, structured_outputs=outputs)
        llm.chat(chats, params, use_tqdm=False)
        times[f"{turn} {name}"] = time.time()
        llm.reset_prefix_cache()
print(json.dumps([times, llm.executor.engine.startup_seconds]))
"""


def time_job(model: str, cache_dir: str) -> str:
    environment = os.environ | {"STEPGRAPH_CACHE_DIR": cache_dir}
    prompts = json.dumps(questions(1000))
    started = time.time()
    output = subprocess.check_output(
        [sys.executable, "-c", _JOB, model], input=prompts, env=environment, text=True
    )
    times, phases = json.loads(output)
    starts = [started, *times.values()]
    laps = {name: end - start for (name, end), start in zip(times.items(), starts, strict=False)}
    return f"{times['first chats'] - started:.2f} s\n  {_listed(laps)}\n  LLM(): {_listed(phases)}"


def _listed(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in seconds.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--warm-runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_dir:
        for cache in ["cold"] + ["warm"] * args.warm_runs:
            print(f"{cache}: {time_job(args.model, cache_dir)}", flush=True)


if __name__ == "__main__":
    main()
