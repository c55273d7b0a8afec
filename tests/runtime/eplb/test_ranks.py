"""Real ranks whose experts move give the results of one process, and of transformers."""

import io
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import QUANTIZED_CHECKPOINTS, VARIANTS, logprob_errors, save_checkpoint
from tests.engines import DEVICE, greedy, metric, prompts_of, run, small_llm
from tests.models.families.test_gpt_oss import save_both_layouts
from tests.runtime.distributed.ranks import STAGES, TENSORS
from tests.runtime.distributed.test_launched import COMPILED, in_parts
from tests.runtime.eplb.ranks import launch
from tests.runtime.lora.adapters import save_adapter

pytestmark = pytest.mark.slow

REPLICAS = {"data_parallel_size": 2}


def waiting(num_redundant, **fields):
    return {"eplb": {"num_redundant_experts": num_redundant, "use_async": False} | fields}


def in_background(num_redundant, **fields):
    return {"eplb": {"num_redundant_experts": num_redundant} | fields}


def launch_beside_transformers(count, tmp_path, *cases):
    files = [tmp_path / f"outputs {index}" for index in range(len(cases))]
    pairs = list(zip(cases, files, strict=True))
    launch(count, *((folder, options | {"save_to": file}) for (folder, options), file in pairs))
    for (folder, _), file in pairs:
        for output in pickle.loads(file.read_bytes())[:3]:
            assert logprob_errors(folder, output).max() < 2e-3


def with_scaled(folder, copy, suffix, factor):
    """A copy of a checkpoint, in which the tensors whose names end so are multiplied."""
    shutil.copytree(folder, copy)
    tensors = load_file(copy / "model.safetensors")
    names = [name for name in tensors if name.endswith(suffix)]
    assert names
    tensors |= {name: tensors[name] * factor for name in names}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


@in_parts
def test_two_ranks(checkpoint, tmp_path, part):
    retrained = {"retrained": save_checkpoint("deepseek-v3", tmp_path / "retrained", seed=1)}
    cases = [
        (checkpoint("deepseek-v3"), REPLICAS | in_background(2) | retrained),
        (checkpoint("granitemoe"), TENSORS | waiting(0, window_size=7)),
        (checkpoint("mixtral"), TENSORS | in_background(1)),  # five experts
        (checkpoint("gemma4-moe"), REPLICAS | waiting(2)),  # it scales by logical expert
        (checkpoint("deepseek-v4"), REPLICAS | waiting(2)),  # hash routing
    ]
    launch_beside_transformers(2, tmp_path, *cases[part])


@in_parts
def test_four_ranks(checkpoint, tmp_path, part):
    retrained = {"retrained": save_checkpoint("deepseek-v3", tmp_path / "retrained", seed=1)}
    cases = [
        (checkpoint("deepseek-v3"), TENSORS | REPLICAS | in_background(8)),
        (checkpoint("qwen2-moe"), {"data_parallel_size": 4} | waiting(2)),
        (checkpoint("deepseek-v3"), STAGES | REPLICAS | waiting(2) | retrained),  # a dense stage
        (checkpoint("granitemoe"), STAGES | TENSORS | in_background(2)),
    ]
    launch_beside_transformers(4, tmp_path, *cases[part])


@in_parts
def test_every_format(tmp_path, part):
    gpt_oss = save_both_layouts(tmp_path)  # with biases
    weight_only = {"quantize_activations": False}
    names = ["awq-moe", "gptq-moe", "fp8-deepseek"]
    w8a8 = REPLICAS | waiting(2) | {"median_error": 0.1 if DEVICE == "cuda" else 1e-3}
    static = QUANTIZED_CHECKPOINTS / "ct-int8-static-moe"
    rescaled = with_scaled(static, tmp_path / "rescaled", "experts.1.down_proj.input_scale", 9)
    cases = [
        (gpt_oss["unpacked"], TENSORS | in_background(2)),
        (gpt_oss["packed"], REPLICAS | waiting(2)),
        *((QUANTIZED_CHECKPOINTS / name, REPLICAS | waiting(2) | weight_only) for name in names),
        (QUANTIZED_CHECKPOINTS / "ct-fp8-moe", w8a8),
        (rescaled, w8a8 | {"retrained": static}),
    ]
    launch(2, *cases[part])


def test_adapters_drafts_and_dummy_weights(checkpoint, setup, tmp_path):
    folder = checkpoint("qwen2-moe")
    adapter = save_adapter(folder, tmp_path / "adapter", r=4, target_modules=["q_proj", "o_proj"])
    target, mtp = setup("mtp")
    launch(
        2,
        (folder, REPLICAS | in_background(2) | {"enable_lora": True, "adapter": adapter.lora_path}),
        (target, TENSORS | waiting(2) | {"speculative_config": mtp | {"back_off": False}}),
        (folder, REPLICAS | waiting(4) | {"load_format": "dummy"}),
    )


def test_compiled(checkpoint):
    """Steps of four tokens or more run as two halves."""
    dbo = {"enable_dbo": True, "dbo_decode_token_threshold": 4, "dbo_prefill_token_threshold": 4}
    launch(2, (checkpoint("deepseek-v3"), REPLICAS | in_background(2) | COMPILED | dbo))


def test_what_cannot_work_is_refused_before_weights_are_read(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2-moe"), tmp_path / "no weights")
    (folder / "model.safetensors").unlink()
    refusals = {
        "6 experts and 3 redundant ones evenly; num_redundant_experts=4 works": waiting(3),
        "num_redundant_experts can be at most 6": waiting(8),
        "needs a GPU of its own for each rank": waiting(0, communicator="torch_nccl"),
    }
    cases = [{"message": x, "eplb_config": y["eplb"]} | TENSORS for x, y in refusals.items()]
    launch(2, *((folder, case) for case in cases))


def test_workers_even_out_a_skewed_router_and_say_so(tmp_path, capfd):
    """Every token goes to the experts that the first rank starts with."""
    family, fields = VARIANTS["deepseek-v3"]
    fields = fields | {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4}
    folder = save_checkpoint((family, fields), tmp_path / "skewed")
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if name.endswith("e_score_correction_bias"):
            tensors[name] = 10.0 * (torch.arange(12) < 4)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    eplb = {"step_interval": 10, "use_async": False}
    eplb |= {"log_balancedness": True, "log_balancedness_interval": 5}
    options = {"enable_expert_parallel": True, "enable_eplb": True, "eplb_config": eplb}
    options |= {"num_gpu_blocks_override": 32}
    options |= {"devices": [0] * 2} if DEVICE == "cuda" else {}

    with small_llm(folder, **REPLICAS, **options) as llm:
        outputs = run(llm, prompts_of(20, 9), greedy(17, logprobs=1))
        assert max(logprob_errors(folder, output).max() for output in outputs) < 2e-3
        assert metric(llm, "eplb_windows") == 1
        assert metric(llm, "eplb_balancedness") == 0.5
        assert metric(llm, "eplb_placed_balancedness") == 1
        assert metric(llm, "eplb_moved_experts") == 2 * 4  # two swaps in each layer
        llm.explain(text := io.StringIO())
        assert "0.50 in the last window, 1.00 as placed" in text.getvalue()
    lines = [x for x in capfd.readouterr().err.splitlines() if "EPLB step" in x]
    assert [line.split()[-1] for line in lines] == ["0.500", "0.500", "1.000"]
