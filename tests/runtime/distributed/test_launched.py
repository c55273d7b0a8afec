"""Real processes under torchrun give one process's results."""

import shutil

import pytest
import torch

from stepgraph.compile.passes import PASSES
from tests.checkpoints import QUANTIZED_CHECKPOINTS, VARIANTS, reference_model, save_checkpoint
from tests.engines import DEVICE
from tests.models.quantization.engines import edited, with_blocks_of_128
from tests.runtime.distributed.ranks import DBO, EXPERTS, STAGES, TENSORS, launch

COMPILED = {"compilation_config": {"pass_config": dict.fromkeys(PASSES, True)}}
SPREAD = TENSORS | {"enable_expert_parallel": True}
KINDS = ["qwen3", "granitemoe", "deepseek-v3"]


in_parts = pytest.mark.parametrize(
    "part", [slice(x, None, 3) for x in range(3)] if DEVICE == "cuda" else [slice(None)]
)
"""On a CPU, starting the ranks takes the time. On a GPU, each case's kernels do."""


def test_each_kind_of_split(checkpoint):
    pairs = zip(KINDS, (STAGES, EXPERTS | DBO, SPREAD), strict=True)
    launch(2, *((checkpoint(name), split) for name, split in pairs))


@pytest.mark.slow
@in_parts
@pytest.mark.parametrize("split", [TENSORS, STAGES], ids=["tensors", "stages"])
def test_dense_sparse_and_latent_models(checkpoint, tmp_path, split, part):
    family, fields = VARIANTS["llama-bias"]
    one_kv_head = save_checkpoint((family, fields | {"num_key_value_heads": 1}), tmp_path)
    names = [*KINDS, "gpt2", "opt-350m", "deepseek-v2-lite"]
    cases = [(folder, split) for folder in [*map(checkpoint, names), one_kv_head]]
    by_group = split | {"num_gpu_blocks_override": 7 if split is STAGES else 15}
    cases += [(checkpoint(name), by_group) for name in ("gemma2", "qwen2-moe")]
    launch(2, *cases[part])


@pytest.mark.slow
def test_experts_spread_over_shards_and_over_replicas(checkpoint):
    launch(2, *((checkpoint(name), split) for name in KINDS[1:] for split in (SPREAD, EXPERTS)))


@pytest.mark.slow
def test_compiled(checkpoint):
    """Each kind of model and of split. The test of four ranks has every pair."""
    pairs = zip(KINDS, (STAGES, EXPERTS, TENSORS), strict=True)
    launch(2, *((checkpoint(name), split | COMPILED) for name, split in pairs))


@pytest.mark.slow
@in_parts
def test_quantized_weights(part):
    names = [
        "awq",
        "awq-moe",
        "gptq-act-order",
        "ct-int4-asymmetric",
        "ct-fp8-block",
        "fp8-deepseek",
        "auto-round",
        "auto-round-awq",
        "gptq-int8",
        "gptq-int8-moe",
        "ct-int8",
        "ct-int8-packed",
        "ct-mixed",
        "modelopt-channel",
    ]
    weight_only = TENSORS | {"quantize_activations": False}
    launch(2, *((QUANTIZED_CHECKPOINTS / name, weight_only) for name in names[part]))


@pytest.mark.slow
@in_parts
def test_quantized_activations_and_kv_cache_scales(part, tmp_path):
    same_scales = {"median_error": 0.1 if DEVICE == "cuda" else 1e-3}
    # A shard takes a token's scale from its own inputs, and a static one from its own experts.
    own_scales = {"median_error": 0.25}
    fp8_cache = {"kv_cache_dtype": "fp8"}
    kv_scales = {
        f"model.layers.{x}.self_attn.k_scale": torch.tensor(0.003 * (1 + x)) for x in range(2)
    }
    two_layers = edited("fp8-deepseek", tmp_path / "two layers", kv_scales)
    cases = [
        ("fp8-block", TENSORS | same_scales),
        (with_blocks_of_128(tmp_path / "blocks"), TENSORS | same_scales),
        ("ct-int8-static-moe", TENSORS | same_scales),
        ("modelopt-kv", TENSORS | same_scales | fp8_cache),
        (two_layers, TENSORS | same_scales | fp8_cache),
        (two_layers, STAGES | same_scales | fp8_cache),
        ("ct-int8-static-moe", SPREAD | own_scales),
        ("ct-int8", TENSORS | own_scales),
        ("ct-fp8-moe", TENSORS | own_scales),
    ]
    launch(2, *((QUANTIZED_CHECKPOINTS / name, split) for name, split in cases[part]))


@pytest.mark.slow
def test_adapters_drafts_and_new_weights(tiny, adapters, retrained, setup, tmp_path):
    trained = shutil.copytree(tiny, tmp_path / "trained")
    torch.save(reference_model(tiny).state_dict(), trained / "trainer.pt")
    training = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20, "enable_sleep_mode": True}
    training |= {"adapters": [x.lora_path for x in adapters.values()], "retrained": trained}
    cases = [(retrained, split | training) for split in (TENSORS, STAGES)]
    drafters = [("eagle", 1), ("eagle3", 2), ("mtp", 2), ("draft_model", 2)]
    drafters += [("peagle", 2), ("pard-other-vocabulary", 2), ("other-vocabulary", 1)]
    for method, ranks in drafters:
        target, drafting = setup(method)
        drafting = drafting | {"back_off": False, "draft_tensor_parallel_size": ranks}
        cases.append((target, TENSORS | {"speculative_config": drafting}))
    launch(2, *cases)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [{}, COMPILED], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", KINDS)
def test_every_split_of_two_and_of_two_by_two(checkpoint, name, mode):
    folder, is_sparse = checkpoint(name), name != "qwen3"
    singles = [TENSORS, STAGES, *[SPREAD, EXPERTS] * is_sparse]
    doubles = [TENSORS | STAGES, *[TENSORS | EXPERTS, STAGES | EXPERTS] * is_sparse]
    launch(2, *((folder, split | mode) for split in singles))
    launch(4, *((folder, split | mode) for split in doubles))
