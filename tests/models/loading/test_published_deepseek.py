"""DeepSeek's published configs and tensors: each is loaded, or skipped on purpose."""

import json
import math

import pytest
import torch
import transformers

from stepgraph.models import ModelConfig, registry
from stepgraph.models.families.deepseek_v4.mtp import DeepSeekV4MTP
from stepgraph.models.families.mtp import DeepSeekV32MTP
from stepgraph.models.layers.linear import LinearBase
from stepgraph.models.loading.weights import weight_targets
from tests.engines import ROOT
from tests.models.loading.test_published_configs import POSITIONS, read_by_both
from tests.models.loading.test_published_weights import shapes_of

pytestmark = pytest.mark.slow

FOUR_LAYERS = json.loads((ROOT / "bench/shapes/deepseek-v4-flash-4l/config.json").read_text())
FLASH = FOUR_LAYERS | {"num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
PRO = FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
}


def loaded_by(model, stored, quantized):
    """The names that `model` takes. `quantized` are the names of weights that have scales."""
    loaded = {model.map_weight_name(name): shape for name, shape in stored.items()}
    loaded.pop(None)
    targets = {name: list(target.shape) for name, target in weight_targets(model)}
    for name in {"embed_tokens.weight", "lm_head.weight"} - loaded.keys():
        assert isinstance(model, DeepSeekV4MTP)  # it borrows the target's
        del targets[name]
    assert loaded == targets
    layers = [(path, x) for path, x in model.named_modules() if isinstance(x, LinearBase)]
    packable = {
        f"{part.name}.weight"
        for path, layer in layers
        if layer.packable and path not in ("lm_head", "eh_proj")
        for part in layer.weight_parts(path)
    }
    assert packable <= set(map(model.map_weight_name, quantized))  # or dummy weights would differ
    return {name for name in stored if model.map_weight_name(name) is not None}


def test_v4_flash_and_its_mtp_head():
    blocks = [*(f"layers.{index}" for index in range(43)), "mtp.0"]
    sparse, heavy = blocks[2:43:2], blocks[3:43:2]
    fp4 = shapes_of(
        ("{}.ffn.experts.{}.(w1|w3).weight", [2048, 4096], blocks, range(256)),
        ("{}.ffn.experts.{}.w2.weight", [4096, 2048], blocks, range(256)),
    )
    fp8 = shapes_of(
        ("{}.attn.wq_a.weight", [1024, 4096], blocks),
        ("{}.attn.wq_b.weight", [32768, 1024], blocks),
        ("{}.attn.wkv.weight", [512, 4096], blocks),
        ("{}.attn.wo_a.weight", [8192, 4096], blocks),
        ("{}.attn.wo_b.weight", [4096, 8192], blocks),
        ("{}.attn.indexer.wq_b.weight", [8192, 1024], sparse),
        ("{}.ffn.shared_experts.(w1|w3).weight", [2048, 4096], blocks),
        ("{}.ffn.shared_experts.w2.weight", [4096, 2048], blocks),
        ("mtp.0.(e|h)_proj.weight", [4096, 4096]),
    )
    plain = shapes_of(
        ("(embed|head).weight", [129280, 4096]),
        ("(norm|mtp.0.norm|mtp.0.enorm|mtp.0.hnorm).weight", [4096]),
        ("(|mtp.0.)hc_head_fn", [4, 16384]),
        ("(|mtp.0.)hc_head_base", [4]),
        ("(|mtp.0.)hc_head_scale", [1]),
        ("{}.hc_(attn|ffn)_fn", [24, 16384], blocks),
        ("{}.hc_(attn|ffn)_base", [24], blocks),
        ("{}.hc_(attn|ffn)_scale", [3], blocks),
        ("{}.(attn|ffn)_norm.weight", [4096], blocks),
        ("{}.attn.attn_sink", [64], blocks),
        ("{}.attn.q_norm.weight", [1024], blocks),
        ("{}.attn.kv_norm.weight", [512], blocks),
        ("{}.attn.compressor.norm.weight", [512], sparse + heavy),
        ("{}.attn.compressor.ape", [4, 1024], sparse),
        ("{}.attn.compressor.(wkv|wgate).weight", [1024, 4096], sparse),
        ("{}.attn.compressor.ape", [128, 512], heavy),
        ("{}.attn.compressor.(wkv|wgate).weight", [512, 4096], heavy),
        ("{}.attn.indexer.compressor.ape", [4, 256], sparse),
        ("{}.attn.indexer.compressor.norm.weight", [128], sparse),
        ("{}.attn.indexer.compressor.(wkv|wgate).weight", [256, 4096], sparse),
        ("{}.attn.indexer.weights_proj.weight", [64, 4096], sparse),
        ("{}.ffn.gate.weight", [256, 4096], blocks),
        ("{}.ffn.gate.tid2eid", [129280, 6], blocks[:3]),
        ("{}.ffn.gate.bias", [256], blocks[3:]),
    )
    # The checkpoint's own totals. It has two FP4 values in an element, and a scale for 32.
    stored = plain | fp8 | fp4
    assert len(stored) + len(fp8) + len(fp4) == 69187
    fp4_values, fp8_values, others = (sum(map(math.prod, x.values())) for x in (fp4, fp8, plain))
    scales = fp4_values // 32 + fp8_values // 128**2
    assert fp4_values // 2 + fp8_values + others + scales == 158_069_433_298

    model_class, config, _ = read_by_both(FLASH)
    mtp = {name for name in stored if name.startswith("mtp.")}
    model = registry.build_model(model_class, config)
    assert loaded_by(model, stored, fp8 | fp4) == stored.keys() - mtp
    head = registry.build_model(DeepSeekV4MTP, ModelConfig(config.fields, POSITIONS))
    assert loaded_by(head, stored, fp8 | fp4) == mtp


def test_v32_and_its_mtp_layer():
    layers, sparse = range(62), range(3, 62)
    layer = "model.layers.{}."
    fp8 = shapes_of(
        (layer + "self_attn.q_a_proj.weight", [1536, 7168], layers),
        (layer + "self_attn.q_b_proj.weight", [24576, 1536], layers),
        (layer + "self_attn.kv_a_proj_with_mqa.weight", [576, 7168], layers),
        (layer + "self_attn.kv_b_proj.weight", [32768, 512], layers),
        (layer + "self_attn.o_proj.weight", [7168, 16384], layers),
        (layer + "self_attn.indexer.wq_b.weight", [8192, 1536], layers),
        (layer + "self_attn.indexer.wk.weight", [128, 7168], layers),
        (layer + "mlp.(gate|up)_proj.weight", [18432, 7168], range(3)),
        (layer + "mlp.down_proj.weight", [7168, 18432], range(3)),
        (layer + "mlp.shared_experts.(gate|up)_proj.weight", [2048, 7168], sparse),
        (layer + "mlp.shared_experts.down_proj.weight", [7168, 2048], sparse),
        (layer + "mlp.experts.{}.(gate|up)_proj.weight", [2048, 7168], sparse, range(256)),
        (layer + "mlp.experts.{}.down_proj.weight", [7168, 2048], sparse, range(256)),
    )
    stored = fp8 | shapes_of(
        ("(model.embed_tokens|lm_head).weight", [129280, 7168]),
        ("model.norm.weight", [7168]),
        (layer + "(input|post_attention)_layernorm.weight", [7168], layers),
        (layer + "self_attn.q_a_layernorm.weight", [1536], layers),
        (layer + "self_attn.kv_a_layernorm.weight", [512], layers),
        (layer + "self_attn.indexer.k_norm.(weight|bias)", [128], layers),
        (layer + "self_attn.indexer.weights_proj.weight", [64, 7168], layers),
        (layer + "mlp.gate.weight", [256, 7168], sparse),
        (layer + "mlp.gate.e_score_correction_bias", [256], sparse),
        ("model.layers.61.(embed_tokens|shared_head.head).weight", [129280, 7168]),
        ("model.layers.61.(enorm|hnorm|shared_head.norm).weight", [7168]),
        ("model.layers.61.eh_proj.weight", [7168, 14336]),
    )
    # The published sizes are the defaults.
    model_class, config, _ = read_by_both({"model_type": "deepseek_v32"})
    mtp = {name for name in stored if name.startswith("model.layers.61.")}
    assert loaded_by(registry.build_model(model_class, config), stored, fp8) == stored.keys() - mtp
    head = registry.build_model(DeepSeekV32MTP, ModelConfig(config.fields, POSITIONS))
    assert loaded_by(head, stored, fp8) == mtp


@pytest.mark.parametrize("fields", [FLASH, PRO, {"model_type": "deepseek_v4"}])
def test_a_v4_config_gives_transformers_model(fields):
    model_class, config, their_config = read_by_both(fields | {"num_hidden_layers": 5})
    for name in model_class.defaults.keys() & vars(their_config).keys():
        assert config.fields[name] == getattr(their_config, name), name
    ours = registry.build_model(model_class, config)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(their_config)
    their_shapes = {
        name: tensor.shape
        for stored_name, whole in theirs.state_dict().items()
        for name, tensor in ours.map_weights(stored_name, whole)
    }
    assert {name: target.shape for name, target in weight_targets(ours)} == their_shapes

    their_rotary = type(theirs.model.rotary_emb)(their_config)
    positions = torch.arange(POSITIONS)[None]
    for rotary, kind in ((ours.rotary, "main"), (ours.compress_rotary, "compress")):
        expected = torch.cat(their_rotary(torch.zeros(1), positions, kind), -1)[0]
        torch.testing.assert_close(rotary.table[:POSITIONS], expected, atol=1e-4, rtol=0)
