"""Cases that every rank runs under torchrun, each against an engine of its own that is not split.

Starting processes takes most of the time, so one launch runs several.
"""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from stepgraph import LoRARequest
from stepgraph.runtime.weights.updates import updatable_weights
from tests.engines import (
    DEVICE,
    ROOT,
    engine_of,
    greedy,
    metric,
    prompts_of,
    run,
    sampled,
    small_llm,
)

TENSORS = {"tensor_parallel_size": 2}
STAGES = {"pipeline_parallel_size": 2}
EXPERTS = {"data_parallel_size": 2, "enable_expert_parallel": True}
DBO = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 9}
_SPLITTING = {*TENSORS, *STAGES, *EXPERTS, *DBO, "all2all_backend", "enable_eplb", "eplb_config"}


def launch(count, *cases):
    """A case is a folder, and arguments of `LLM` beside those that `check` takes."""
    printed = torchrun(count, __name__, json.dumps(cases, default=str))
    assert printed.count("agrees") == count * len(cases)


def torchrun(count, module, argument):
    """What the ranks print, once all have succeeded."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(count), "-m", module]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    process = subprocess.run(
        [*command, argument],
        cwd=ROOT, env=variables, capture_output=True, text=True, timeout=400,
    )  # fmt: skip
    errors = "\n".join(
        line for line in process.stderr.splitlines() if "Loading weights" not in line
    )
    assert process.returncode == 0, errors[-9000:]
    return process.stdout


def assert_same(outputs, expected, tolerance=1e-3):
    assert len(outputs) == len(expected)
    for ours, theirs in zip(outputs, expected, strict=True):
        (first,), (second,) = ours.outputs, theirs.outputs
        assert first.token_ids == second.token_ids
        for x, y in (
            (first.logprobs, second.logprobs),
            (ours.prompt_logprobs, theirs.prompt_logprobs),
        ):
            assert (x is None) == (y is None)
            assert x is None or abs(x.logprobs - y.logprobs).max(initial=0) < tolerance


def job(vocab_size=517, seed=0):
    prompts = prompts_of(40, 9, 33, 1, 20, seed=seed)
    prompts = [
        {"prompt_token_ids": [x % vocab_size for x in p["prompt_token_ids"]]} for p in prompts
    ]
    return prompts, [
        greedy(20, logprobs=2),
        sampled(25, seed=1, top_p=0.9, repetition_penalty=1.3, logprobs=1),
        greedy(24, prompt_logprobs=2),
        greedy(3),
        sampled(18, seed=2, temperature=30),
    ]


def assert_close(outputs, expected, median_error):
    """For rounded activations, where a sum in another order may change a later token."""
    pairs = zip(outputs, expected, strict=True)
    ((ours, theirs),) = (
        (x.prompt_logprobs, y.prompt_logprobs) for x, y in pairs if x.prompt_logprobs
    )
    assert np.median(abs(ours.logprobs - theirs.logprobs)) < median_error


def run_from_a_snapshot(llm, **options):
    """The second prompt starts from the recurrent state that the first left at 64 tokens."""
    (first,) = prompts_of(85, seed=9)
    second = {"prompt_token_ids": [*first["prompt_token_ids"][:70], 5, 6]}
    outputs = [run(llm, x, greedy(20, logprobs=2), **options)[0] for x in (first, second)]
    assert [output.num_cached_tokens for output in outputs] == [0, 64]
    return outputs


def check(
    folder, adapters=(), retrained=None, median_error=None, snapshots=False, exact=False, **options
):
    """`exact` runs one request, so that both engines run the same steps and round alike."""
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    config = json.loads(Path(folder, "config.json").read_text())
    shared = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_batched_tokens": 32}
    if snapshots:
        shared["max_model_len"] = 112
    plain = {name: x for name, x in options.items() if name not in _SPLITTING} | shared
    prompts, params = job(config.get("text_config", config)["vocab_size"])
    if replicas := options.get("data_parallel_size"):  # with uneven work, so that one stands by
        lone = slice(2, 3) if median_error else slice(1, 2)
        mine = lone if rank >= world // replicas else slice(None)
        prompts, params = prompts[mine], params[mine]
    if exact:
        prompts, params = prompts[2:3], params[2:3]
    loras = [LoRARequest("a", 1, path) for path in adapters] + [None] * len(prompts)

    def run_all(llm):
        outputs = run(llm, prompts, params, lora_request=loras[: len(prompts)])
        return outputs + (run_from_a_snapshot(llm, lora_request=loras[0]) if snapshots else [])

    devices = [0] * world if DEVICE == "cuda" else None
    launched = {"distributed_executor_backend": "external_launcher", "devices": devices}
    with small_llm(folder, **{"num_gpu_blocks_override": 7} | options | shared | launched) as split:
        unsplit = {
            "compilation_config": 0,
            "speculative_config": None,
            "num_gpu_blocks_override": 99,
        }
        with small_llm(retrained or folder, **plain | unsplit) as whole:
            expected, whole_bytes = run_all(whole), _bytes(whole)
        if retrained:
            run(split, prompts, params)
            split.sleep(2), split.wake_up()
            split.load_weights(torch.load(Path(retrained, "trainer.pt")))
        outputs = run_all(split)
        if median_error:
            assert_close(outputs, expected, median_error)
        else:
            assert_same(outputs, expected, 1e-5 if exact else 1e-3)
        assert len(prompts) == 1 or metric(split, "num_preemptions")
        assert not options.get("speculative_config") or metric(
            split, "spec_decode_num_accepted_tokens"
        )
        assert _bytes(split) < 0.9 * whole_bytes


def _bytes(llm):
    return sum(tensor.nbytes for tensor in updatable_weights(engine_of(llm).model))


if __name__ == "__main__":
    for folder, options in json.loads(sys.argv[1]):
        try:
            check(folder, **options)
        except BaseException as error:
            error.add_note(f"in {folder} with {options}")
            raise
        print("agrees", flush=True)
        gc.freeze()  # or closing each engine searches every imported module
