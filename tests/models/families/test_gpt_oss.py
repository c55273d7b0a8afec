"""gpt-oss against transformers. Its MXFP4 checkpoints are compared with dequantized copies."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepgraph import LoRARequest
from stepgraph.compile.passes import PASSES
from stepgraph.kernels.linear.weight import MXFP4
from stepgraph.models import ModelConfig, registry
from stepgraph.models.families.gpt_oss import GptOss
from stepgraph.models.loading.weights import weight_targets
from tests.checkpoints import (
    edit_config,
    logprob_errors,
    reference_logits,
    reference_model,
    save_checkpoint,
)
from tests.engines import ROOT, engine_of, greedy, metric, prompts_of, run, sampled, small_llm
from tests.runtime.distributed.ranks import EXPERTS, STAGES, TENSORS, launch

pytestmark = pytest.mark.slow

FIELDS = {
    "intermediate_size": 128,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 12,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 131072,
}
each_layout = pytest.mark.parametrize("layout", ["unpacked", "packed"])


def rewrite_weights(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_both_layouts(root, **fields):
    """A packed checkpoint, and an unpacked one of what transformers dequantizes it to.

    The gate and up projections are large enough to be clamped often.
    """
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    unpacked = save_checkpoint(("gpt_oss", FIELDS | fields), root / "unpacked")
    packed = shutil.copytree(unpacked, root / "packed")
    tensors = load_file(unpacked / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in tensors:
        if name.endswith("sinks"):
            tensors[name] = 2 + 10 * tensors[name]
    packed_tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        num_experts, num_inputs, num_outputs = packed_tensors.pop(name).shape
        shape = (num_experts, num_outputs, num_inputs // 32)
        lowest = 123 if name.endswith("gate_up_proj") else 117
        blocks = torch.randint(256, (*shape, 16), generator=generator).byte()
        scales = torch.randint(lowest, lowest + 3, shape, generator=generator).byte()
        packed_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    rewrite_weights(unpacked, tensors)
    rewrite_weights(packed, packed_tensors)
    edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    return {"unpacked": unpacked, "packed": packed}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return save_both_layouts(tmp_path_factory.mktemp("gpt-oss"))


def assert_match(checkpoints, outputs):
    assert max(logprob_errors(checkpoints["unpacked"], output).max() for output in outputs) < 2e-3


@each_layout
def test_chunks_forks_preemption_and_prefix_hits_match_transformers(checkpoints, layout):
    prompts = prompts_of(90, 9, 41)
    params = [
        greedy(20, logprobs=2, prompt_logprobs=2),
        sampled(40, n=3, seed=1, logprobs=2),
        greedy(40, logprobs=2),
    ]
    with small_llm(checkpoints[layout], max_model_len=128, num_gpu_blocks_override=24) as llm:
        assert_match(checkpoints, run(llm, prompts, params))
        assert metric(llm, "num_preemptions")
        run(llm, prompts[0], greedy(1))
        (again,) = run(llm, prompts[0], greedy(8, logprobs=2))
        assert again.num_cached_tokens
        assert_match(checkpoints, [again])
        down = engine_of(llm).model.layers[0].mlp.experts.down_proj
        assert (down.quantized is not None) == (layout == "packed")


def test_fused_passes_and_ngram_drafts_match_transformers(checkpoints):
    options = {
        "compilation_config": {"pass_config": dict.fromkeys(PASSES, True)},
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    prompt = {"prompt_token_ids": [5, 6, 7, 8] * 10}
    params = greedy(30, logprobs=2, allowed_token_ids=[5, 6])
    with small_llm(checkpoints["packed"], **options) as llm:
        assert_match(checkpoints, run(llm, [prompt, *prompts_of(70)], params))
        assert metric(llm, "spec_decode_num_accepted_tokens")


@pytest.mark.gpu
def test_bfloat16_kernels_are_as_near_to_float32_as_transformers_in_bfloat16(checkpoints):
    options = {"dtype": "bfloat16", "compilation_config": None, "max_num_batched_tokens": 128}
    params = [greedy(n, logprobs=1, prompt_logprobs=1) for n in (30, 20, 10, 10, 10)]
    with small_llm(checkpoints["packed"], **options) as llm:
        outputs = run(llm, prompts_of(150, 9, 41, 3, 20), params)
    folder = checkpoints["unpacked"]
    ours = torch.cat([logprob_errors(folder, output) for output in outputs])
    tokens = outputs[0].prompt_token_ids
    exact, rounded = (
        reference_logits(folder, tokens, dtype=dtype).float().log_softmax(-1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert ours.median() < 1.5 * (exact - rounded).abs().median()


def test_lora_on_attention_matches_peft(checkpoints, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = reference_model.__wrapped__(checkpoints["unpacked"])
    model = peft.get_peft_model(model, config)
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    request = LoRARequest("a", 1, str(tmp_path / "adapter"))
    with small_llm(checkpoints["packed"], enable_lora=True) as llm:
        (output,) = run(llm, prompts_of(30), greedy(5, logprobs=2), lora_request=request)
    assert logprob_errors(tmp_path / "merged", output).max() < 2e-3


@each_layout
def test_weights_are_updated_in_place_from_dummy_ones(checkpoints, layout):
    with small_llm(checkpoints[layout], load_format="dummy") as llm:
        layer = engine_of(llm).model.layers[0]
        assert layer.self_attn.o_proj.quantized is None
        if layout == "packed":
            assert layer.mlp.experts.gate_up_proj.quantized.as_weight().format == MXFP4
        llm.load_weights(load_file(checkpoints[layout] / "model.safetensors"))
        assert_match(checkpoints, run(llm, prompts_of(30), greedy(3, logprobs=2)))


def test_ranks_agree_with_one_engine(checkpoints, tmp_path):
    """Experts of 96 cannot be cut between pairs of MXFP4 groups, so each rank takes whole ones."""
    narrow = save_both_layouts(tmp_path, intermediate_size=96)
    blocks = {"num_gpu_blocks_override": 12}
    launch(
        2,
        (checkpoints["unpacked"], TENSORS | blocks),
        (checkpoints["packed"], TENSORS | blocks),
        (narrow["packed"], TENSORS | blocks),
        (checkpoints["packed"], EXPERTS | blocks),
        (checkpoints["packed"], STAGES),
    )


def test_a_config_with_few_fields_has_transformers_defaults(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["unpacked"], tmp_path / "few")
    edit_config(folder, without=("rope_parameters", "layer_types", "attention_bias"))
    with small_llm(folder) as llm:
        (output,) = run(llm, prompts_of(60), greedy(3, logprobs=2))
    assert logprob_errors(folder, output).max() < 2e-3
    with pytest.raises(ValueError, match=r"swiglu_limit=5\.0 in config\.json is not supported"):
        small_llm(folder, hf_overrides={"swiglu_limit": 5.0})


DAMAGE = {
    "NaN or above": ("_scales", lambda x: torch.full_like(x, 255)),
    "not E8M0": ("_scales", lambda x: x.float()),
    "need one for every 32": ("_scales", lambda x: x[..., :2].contiguous()),
    "3 dimensions, not 4": ("_blocks", lambda x: x.flatten(2)),
    "5.down_proj": ("_blocks", lambda x: x[:5]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused(checkpoints, tmp_path, message):
    kind, damage = DAMAGE[message]
    folder = shutil.copytree(checkpoints["packed"], tmp_path / "damaged")
    tensors = load_file(checkpoints["packed"] / "model.safetensors")
    name = f"model.layers.1.mlp.experts.down_proj{kind}"
    rewrite_weights(folder, tensors | {name: damage(tensors[name])})
    with pytest.raises(ValueError, match=message):
        small_llm(folder)


def test_every_tensor_of_gpt_oss_20b_is_loaded():
    """The names are those of the published index, and the sizes add up to the total it states."""
    layer = {
        "input_layernorm.weight": (2880,),
        "post_attention_layernorm.weight": (2880,),
        "self_attn.sinks": (64,),
        "mlp.router.weight": (32, 2880),
        "mlp.router.bias": (32,),
    }
    for x, num_outputs, num_inputs in zip(
        "qkvo", (4096, 512, 512, 2880), (2880, 2880, 2880, 4096), strict=True
    ):
        layer[f"self_attn.{x}_proj.weight"] = (num_outputs, num_inputs)
        layer[f"self_attn.{x}_proj.bias"] = (num_outputs,)
    for projection, num_outputs in (("gate_up_proj", 5760), ("down_proj", 2880)):
        layer[f"mlp.experts.{projection}_bias"] = (32, num_outputs)
        layer[f"mlp.experts.{projection}_blocks"] = (32, num_outputs, 90, 16)
        layer[f"mlp.experts.{projection}_scales"] = (32, num_outputs, 90)
    shapes = {f"model.layers.{i}.{name}": x for i in range(24) for name, x in layer.items()}
    shapes["model.norm.weight"] = (2880,)
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = (201088, 2880)
    tensors = {}
    for name, shape in shapes.items():
        dtype = torch.uint8 if name.endswith(("_blocks", "_scales")) else torch.bfloat16
        tensors[name] = torch.empty(shape, dtype=dtype, device="meta")
    assert sum(x.nbytes for x in tensors.values()) == 13_761_264_768

    fields = json.loads((ROOT / "bench/shapes/gpt-oss-20b/config.json").read_text())
    config = GptOss.read_config(ModelConfig(fields))
    config.max_model_len = 16
    model = registry.build_model(GptOss, config)
    expected = {}
    for name, target in weight_targets(model):
        expected[name] = target.shape
        if ".experts." in name and name.endswith("weight"):
            expected[name] = (2880, 2880 // 2)
            expected[name.replace("weight", "scale")] = (2880, 2880 // 32)
    mapped = (x for item in tensors.items() for x in model.map_weights(*item))
    assert {name: part.shape for name, part in mapped} == expected
