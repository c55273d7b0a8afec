"""Cases that every rank runs under torchrun, with experts that move every few steps."""

import gc
import json
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stepgraph import LoRARequest
from stepgraph.runtime.eplb.balancer import ExpertBalancer
from tests.engines import DEVICE, engine_of, graphs_of, greedy, metric, run, small_llm
from tests.runtime.distributed.ranks import assert_close, assert_same, job, torchrun

_SMALL = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_batched_tokens": 32}
_ONE_RANK = {
    "tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "enable_expert_parallel": False,
    "enable_dbo": False,
    "dbo_decode_token_threshold": None,
    "dbo_prefill_token_threshold": None,
    "compilation_config": 0,
    "speculative_config": None,
}


def launch(count, *cases):
    """A case is a folder, and arguments of `LLM` beside those that `check` takes."""
    printed = torchrun(count, __name__, json.dumps(cases, default=str))
    assert printed.count("agrees") == count * len(cases)


def balancer_of(llm):
    """None in a stage without experts."""
    features = engine_of(llm).core.features
    return next((x for x in features if isinstance(x, ExpertBalancer)), None)


def check(folder, eplb, retrained=None, adapter=None, median_error=None, save_to=None, **options):
    """Results equal one process's while experts move, also after sleep and with new weights."""
    world = int(os.environ["WORLD_SIZE"])
    is_first_replica = int(os.environ["RANK"]) < world // options.get("data_parallel_size", 1)
    config = json.loads(Path(folder, "config.json").read_text())
    prompts, params = job(config["vocab_size"])
    for x in params:
        x.max_tokens //= 3
    if not is_first_replica:  # it finishes early, and then runs padding
        prompts, params = prompts[2:3], params[2:3]
    loras = [adapter and LoRARequest("a", 1, adapter), None, None, None, None][: len(prompts)]

    def outputs_of(llm):
        return run(llm, prompts, params, lora_request=loras)

    def of_one_process(weights):
        with small_llm(weights, **options | _SMALL | _ONE_RANK) as whole:
            return outputs_of(whole)

    def assert_agrees(expected):
        outputs = outputs_of(llm)
        if median_error:
            assert_close(outputs, expected, median_error)
        else:
            assert_same(outputs, expected)
        return outputs

    split = {
        "enable_expert_parallel": True,
        "enable_eplb": True,
        "eplb_config": {"step_interval": 3, "window_size": 2} | eplb,
        "enable_sleep_mode": True,
        "distributed_executor_backend": "external_launcher",
        "devices": [0] * world if DEVICE == "cuda" else None,
        "num_gpu_blocks_override": 16,
    }
    with small_llm(folder, **split | options | _SMALL) as llm:
        balancer = balancer_of(llm)
        if options.get("load_format") == "dummy":  # each rank has other weights than one process
            expected = outputs_of(llm)
        else:
            expected = of_one_process(folder)
        outputs = assert_agrees(expected)
        if save_to and int(os.environ["RANK"]) == 0:
            Path(save_to).write_bytes(pickle.dumps(outputs))

        graphs = dict(graphs_of(llm))
        keeps_weights = retrained or options.get("load_format") == "dummy"
        llm.sleep(1 if keeps_weights else 2), llm.wake_up()
        if not keeps_weights:
            llm.reload_weights()
        assert_agrees(expected)
        assert balancer is None or metric(llm, "eplb_moved_experts")
        assert graphs.items() <= graphs_of(llm).items()
        if not options.get("speculative_config"):  # whose steps vary with the timing
            assert len(graphs_of(llm)) == len(graphs)
            assert_only_real_tokens_count(llm, is_first_replica)
        else:
            assert metric(llm, "spec_decode_num_accepted_tokens")
            assert balancer.layers[-1].model is not engine_of(llm).model
            assert balancer.layers[-1].counters.any()

        if retrained:
            assert_a_refused_update_changes_no_rank(llm, retrained)
            assert_agrees(expected)
            llm.load_weights(load_file(Path(retrained, "model.safetensors")))
            assert_agrees(of_one_process(retrained))


def assert_only_real_tokens_count(llm, is_first_replica):
    """The other replicas have a shorter prompt, and pad their steps to the first one's."""
    balancer = balancer_of(llm)
    layers = balancer.layers if balancer else []
    before = [int(layer.counters.sum()) for layer in layers]
    num_tokens = 37 if is_first_replica else 3
    run(llm, {"prompt_token_ids": [7] * num_tokens}, greedy(1))
    for layer, count in zip(layers, before, strict=True):
        assert layer.counters.sum() - count == num_tokens * layer.experts.top_k


def assert_a_refused_update_changes_no_rank(llm, retrained):
    """Only some ranks hold the expert that is wrong."""
    tensors = load_file(Path(retrained, "model.safetensors"))
    wrong = max(name for name in tensors if name.endswith("experts.1.down_proj.weight"))
    with pytest.raises(ValueError, match=r"experts\.1\.down_proj"):
        llm.load_weights(tensors | {wrong: torch.zeros(3, 3)})


def refuse(folder, message, **options):
    devices = [0] * int(os.environ["WORLD_SIZE"]) if DEVICE == "cuda" else None
    launched = {"distributed_executor_backend": "external_launcher", "devices": devices}
    with pytest.raises(ValueError, match=message):
        small_llm(folder, enable_expert_parallel=True, enable_eplb=True, **options | launched)


if __name__ == "__main__":
    for folder, options in json.loads(sys.argv[1]):
        try:
            (refuse if "message" in options else check)(folder, **options)
        except BaseException as error:
            error.add_note(f"in {folder} with {options}")
            raise
        print("agrees", flush=True)
        gc.freeze()  # or closing each engine searches every imported module
