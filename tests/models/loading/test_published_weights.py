"""Every tensor of a published checkpoint has its place in the model, or is skipped on purpose."""

import itertools
import re

import pytest
import torch

from stepgraph.models import ModelConfig, registry
from stepgraph.models.families.mtp import Glm4MoEMTP
from stepgraph.models.loading.weights import weight_targets
from tests.models.loading.test_published_configs import PUBLISHED, read_by_both

pytestmark = pytest.mark.slow


def expand(pattern, *indices):
    """The names in `pattern`, which has {} for each of `indices` and (a|b) for alternatives."""
    choices = [part.split("|") for part in re.split("[()]", pattern)]
    names = ("".join(parts) for parts in itertools.product(*choices))
    return [name.format(*index) for name in names for index in itertools.product(*indices)]


def shapes_of(*entries):
    return {name: shape for pattern, shape, *rest in entries for name in expand(pattern, *rest)}


def skipped_by(model, stored):
    """Checks that the other tensors fill all its weights but a tied LM head."""
    loaded = {
        name: list(tensor.shape)
        for stored_name, shape in stored.items()
        for name, tensor in model.map_weights(stored_name, torch.empty(shape, device="meta"))
    }
    targets = {name: list(target.shape) for name, target in weight_targets(model)}
    if model.lm_head.weight is model.embed_tokens.weight:
        del targets["lm_head.weight"]
    assert loaded == targets
    return {name for name in stored if model.map_weight_name(name) is None}


def test_gemma4_31b():
    layers = range(60)
    full = range(5, 60, 6)
    sliding = [x for x in layers if x not in full]
    layer = "model.language_model.layers.{}."
    norms = "(input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight"
    text = shapes_of(
        ("model.language_model.embed_tokens.weight", [262144, 5376]),
        ("model.language_model.norm.weight", [5376]),
        (layer + norms, [5376], layers),
        (layer + "layer_scalar", [1], layers),
        (layer + "mlp.(gate|up)_proj.weight", [21504, 5376], layers),
        (layer + "mlp.down_proj.weight", [5376, 21504], layers),
        (layer + "self_attn.(q|k)_norm.weight", [256], sliding),
        (layer + "self_attn.q_proj.weight", [8192, 5376], sliding),
        (layer + "self_attn.(k|v)_proj.weight", [4096, 5376], sliding),
        (layer + "self_attn.o_proj.weight", [5376, 8192], sliding),
        (layer + "self_attn.(q|k)_norm.weight", [512], full),
        (layer + "self_attn.q_proj.weight", [16384, 5376], full),
        (layer + "self_attn.k_proj.weight", [2048, 5376], full),
        (layer + "self_attn.o_proj.weight", [5376, 16384], full),
    )
    layers = range(27)
    layer = "model.vision_tower.encoder.layers.{}."
    vision = shapes_of(
        ("model.embed_vision.embedding_projection.weight", [5376, 1152]),
        ("model.vision_tower.patch_embedder.input_proj.weight", [1152, 768]),
        ("model.vision_tower.patch_embedder.position_embedding_table", [2, 10240, 1152]),
        ("model.vision_tower.std_(bias|scale)", [1152]),
        (layer + norms, [1152], layers),
        (layer + "mlp.(gate|up)_proj.linear.weight", [4304, 1152], layers),
        (layer + "mlp.down_proj.linear.weight", [1152, 4304], layers),
        (layer + "self_attn.(q|k)_norm.weight", [72], layers),
        (layer + "self_attn.(q|k|v|o)_proj.linear.weight", [1152, 1152], layers),
    )
    stored = text | vision
    assert len(stored) == 1188  # the checkpoint's own totals
    assert sum(torch.Size(shape).numel() for shape in stored.values()) == 31_273_088_876
    model_class, config, _ = read_by_both(PUBLISHED["google/gemma-4-31B-it"])
    assert skipped_by(registry.build_model(model_class, config), stored) == vision.keys()


def test_glm_air_and_its_mtp_layer():
    layers = range(47)
    sparse = range(1, 47)
    experts = range(128)
    layer = "model.layers.{}."
    stored = shapes_of(
        ("(model.embed_tokens|lm_head).weight", [151552, 4096]),
        ("model.norm.weight", [4096]),
        (layer + "(input|post_attention)_layernorm.weight", [4096], layers),
        (layer + "self_attn.q_proj.weight", [12288, 4096], layers),
        (layer + "self_attn.q_proj.bias", [12288], layers),
        (layer + "self_attn.(k|v)_proj.weight", [1024, 4096], layers),
        (layer + "self_attn.(k|v)_proj.bias", [1024], layers),
        (layer + "self_attn.o_proj.weight", [4096, 12288], layers),
        ("model.layers.0.mlp.(gate|up)_proj.weight", [10944, 4096]),
        ("model.layers.0.mlp.down_proj.weight", [4096, 10944]),
        (layer + "mlp.gate.weight", [128, 4096], sparse),
        (layer + "mlp.gate.e_score_correction_bias", [128], sparse),
        (layer + "mlp.shared_experts.(gate|up)_proj.weight", [1408, 4096], sparse),
        (layer + "mlp.shared_experts.down_proj.weight", [4096, 1408], sparse),
        (layer + "mlp.experts.{}.(gate|up)_proj.weight", [1408, 4096], sparse, experts),
        (layer + "mlp.experts.{}.down_proj.weight", [4096, 1408], sparse, experts),
        ("model.layers.46.(embed_tokens|shared_head.head).weight", [151552, 4096]),
        ("model.layers.46.(enorm|hnorm|shared_head.norm).weight", [4096]),
        ("model.layers.46.eh_proj.weight", [4096, 8192]),
    )
    model_class, config, _ = read_by_both(PUBLISHED["zai-org/GLM-4.5-Air"])
    mtp = {name for name in stored if name.startswith("model.layers.46.")}
    assert skipped_by(registry.build_model(model_class, config), stored) == mtp
    head = registry.build_model(Glm4MoEMTP, ModelConfig(config.fields, config.max_model_len))
    assert skipped_by(head, stored) == stored.keys() - mtp
