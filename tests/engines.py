"""Small engines, and what tests ask of them."""

import collections
import contextlib
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from stepgraph import LLM, SamplingParams
from stepgraph.runtime.engine.raw_request import raw_requests
from tests.checkpoints import VOCAB_SIZE

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def small_llm(folder, **arguments):
    """Uncompiled unless a test says otherwise. On a GPU its steps are still CUDA graphs."""
    small = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    return LLM(folder, **small | {"dtype": "float32", "compilation_config": 0} | arguments)


def prompts_of(*lengths, seed=0):
    chance = random.Random(seed)
    return [{"prompt_token_ids": chance.choices(range(2, VOCAB_SIZE), k=n)} for n in lengths]


def greedy(max_tokens=12, **fields):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | fields, max_tokens=max_tokens)


def sampled(max_tokens=12, **fields):
    return SamplingParams(**{"ignore_eos": True} | fields, max_tokens=max_tokens)


def run(llm, prompts, params, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def complete(llm, prompt, params):
    """The first completion of one prompt."""
    return run(llm, prompt, params)[0].outputs[0]


def tokens_of(outputs):
    return [completion.token_ids for output in outputs for completion in output.outputs]


def metric(llm, name):
    return sum(x.value for x in llm.get_metrics() if x.name == f"stepgraph:{name}")


def engine_of(llm):
    """The `Engine` that `build` made for an `LLM` in this process. Its parts are the seams."""
    return llm.executor.engine


def run_ahead(llm, steps=3):
    """Keep so many steps in flight, as on a GPU. A CPU engine has one."""
    engine_of(llm).core.max_steps_in_flight = steps


def fill_kv_cache_with_nan(llm):
    """So that reading an entry that was never written shows."""
    cache = engine_of(llm).cache
    for tensor in (*cache.tensors, *(cache.states.tensors if cache.states else ())):
        tensor.fill_(torch.nan)


def graphs_of(llm):
    return engine_of(llm).core.runner.graphs.captured_graphs


def prepare_requests(llm, prompts, params):
    """Checked requests, for a `Driver`."""
    return llm.executor.prepare(raw_requests(prompts, params, params_name="sampling_params"))


def finish_requests(llm, requests):
    output_queue = collections.deque()
    llm.executor.submit(requests, output_queue)
    return [llm.executor.next_output(output_queue)[1] for _ in requests]


@contextlib.contextmanager
def runtime_calls():
    calls = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield calls
    calls += [event.name for event in profile.events() if event.name.startswith("cu")]


def start_python(code, *arguments, **environment):
    """A fresh process. A variable set to None is removed."""
    variables = os.environ | {"PYTHONPATH": _python_path()} | environment
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its standard output and error, once it has succeeded."""
    output, errors = process.communicate(timeout=800)
    assert process.returncode == 0, errors[-4000:]
    return output, errors


def run_python(code, *arguments, **environment):
    return finish(start_python(code, *arguments, **environment))


def _python_path():
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
