"""Published configs, read by us and by transformers. Neither side has weights.

published_configs.json has them without the longest lists of token ids, and some without the
fields that change nothing.
"""

import copy
import json
import math

import pytest
import torch
import transformers

from stepgraph.models import ModelConfig, Rotary, registry
from stepgraph.models.families.gemma4_config import configs_by_type
from stepgraph.models.layers.attention import Attention, MLAAttention, SharedKVAttention
from stepgraph.models.loading.weights import weight_targets
from stepgraph.models.quantization.schemes import find_scheme
from tests.engines import ROOT
from tests.marks import slow

PUBLISHED = json.loads((ROOT / "tests/models/loading/published_configs.json").read_text())
for path in sorted(ROOT.glob("bench/shapes/*/config.json")):
    if "deepseek-v4" not in path.parent.name:  # test_published_deepseek.py has it
        PUBLISHED[path.parent.name] = json.loads(path.read_text())
LAYERS = 6
POSITIONS = 200
DERIVED = {
    *("head_dim", "num_key_value_heads", "word_embed_proj_dim", "layer_types", "n_inner"),
    *("intermediate_size", "full_attn_idxs", "time_step_rank", "mamba_d_head", "layers_block_type"),
    "per_layer_config",
}
"""Where these are null or "auto", the comparison of the built models covers them."""
OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1}
HEAD_IS_OUTSIDE = {"mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
SLOW_TYPES = {"gemma4", "gemma4_unified", "glm4_moe", "mistral3", "qwen3_vl_moe"}


def shortened(fields):
    fields = copy.deepcopy(fields)
    text = fields.get("text_config", fields)
    if text.get("num_hidden_layers", 0) > LAYERS and not text.get("num_kv_shared_layers"):
        text["num_hidden_layers"] = LAYERS
        if "layer_types" in text:
            del text["layer_types"][LAYERS:]
        if pattern := text.get("hybrid_override_pattern"):  # keep a layer of each type
            text["hybrid_override_pattern"] = pattern[pattern.index("*") + 1 - LAYERS :][:LAYERS]
    return fields


def whole_config(name):
    fields = shortened(PUBLISHED[name])
    return transformers.CONFIG_MAPPING[fields["model_type"]](**fields)


def read_by_both(fields):
    theirs = transformers.CONFIG_MAPPING[fields["model_type"]](**copy.deepcopy(fields))
    stated = ModelConfig(fields | {"architectures": registry.architectures_of(fields)})
    model_class = registry.native_model_class(stated)
    ours = model_class.read_config(stated)
    ours.max_model_len = POSITIONS
    text = getattr(theirs, "text_config", theirs)
    text.allow_global_per_layer_attribute_access = True  # Gemma 4's heads differ by layer
    if fields["model_type"] in HEAD_IS_OUTSIDE:
        text.tie_word_embeddings = theirs.tie_word_embeddings
    return model_class, ours, text


def assert_same_fields(model_class, ours, theirs):
    for name in model_class.defaults:
        value = ours.fields[name]
        if not hasattr(theirs, name) or (value in (None, "auto") and name in DERIVED):
            continue
        expected = getattr(theirs, name)
        if name == "sliding_window" and ours.get("use_sliding_window") is False:
            continue
        if name == "max_position_embeddings":
            value += ours.get("first_position", 0)
        if name.endswith("suppress_tokens") and value is None:  # generation_config.json has them
            continue
        if name == "layer_types":
            value = [OLD_LAYER_TYPES.get(x, x) for x in value]
        if name == "time_step_limit":
            value, expected = tuple(value or (0, math.inf)), tuple(expected)
        assert (value or None) == (expected or None), name


def assert_same_weights(ours, theirs):
    """By name and shape. A count of parameters would miss our float32 buffers."""
    their_shapes = {
        name: tensor.shape
        for stored_name, whole in theirs.state_dict().items()
        for name, tensor in ours.map_weights(stored_name, whole)
    }
    assert {name: target.shape for name, target in weight_targets(ours)} == their_shapes


@pytest.mark.parametrize(
    "name", [slow(name) if x["model_type"] in SLOW_TYPES else name for name, x in PUBLISHED.items()]
)
def test_a_published_config_gives_transformers_model(name):
    model_class, config, their_config = read_by_both(shortened(PUBLISHED[name]))
    assert_same_fields(model_class, config, their_config)
    assert (find_scheme(config, None) is not None) == ("quantization_config" in PUBLISHED[name])
    ours = registry.build_model(model_class, config)
    is_recurrent = bool(registry.recurrent_layers(ours))
    if "rope_theta" not in model_class.defaults and not is_recurrent:
        return

    with torch.device("meta"):
        if has_tower := hasattr(ours, "vision"):
            theirs = transformers.AutoModelForImageTextToText.from_config(whole_config(name))
        else:
            theirs = transformers.AutoModelForCausalLM.from_config(their_config)
    if has_tower:
        assert_same_weights(ours, theirs)
        theirs = theirs.model.language_model
    elif is_recurrent or PUBLISHED[name]["model_type"] in SLOW_TYPES:
        assert_same_weights(ours, theirs)
    else:
        assert sum(x.numel() for x in ours.parameters()) == theirs.num_parameters()

    modules = (x.source if isinstance(x, SharedKVAttention) else x for x in ours.modules())
    layers = [x for x in modules if isinstance(x, Attention | MLAAttention)]
    their_layers = [x for x in theirs.modules() if type(x).__name__.endswith("Attention")]
    usual_window = getattr(their_config, "sliding_window", None)
    for layer, their_layer in zip(layers, their_layers, strict=True):
        assert layer.scale == pytest.approx(their_layer.scaling)
        their_window = getattr(their_layer, "sliding_window", usual_window)
        assert getattr(layer.cache_spec, "window", 0) == (their_window or 0)

    rotaries = {path: x for path, x in ours.named_modules() if isinstance(x, Rotary)}
    their_rotary_class = type(getattr(theirs.base_model, "rotary_emb", None))
    assert bool(rotaries) == issubclass(their_rotary_class, torch.nn.Module)
    for path, rotary in rotaries.items():
        their_rotary = their_rotary_class(their_config)
        is_nested = "full_attention" in their_config.rope_parameters
        prefix = path.rpartition(".")[2] + "_" if is_nested else ""
        angles = torch.arange(POSITIONS)[:, None] * getattr(their_rotary, prefix + "inv_freq")
        scale = getattr(their_rotary, prefix + "attention_scaling")
        expected = torch.cat([angles.cos(), angles.sin()], -1) * scale
        torch.testing.assert_close(rotary.table[:POSITIONS], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "model_type",
    sorted({fields["model_type"] for fields in PUBLISHED.values()} | {"ministral"}),
)
def test_missing_fields_have_transformers_defaults(model_type):
    fields = {"model_type": model_type}
    if model_type == "xlm-roberta":  # we use RoBERTa's class, and no published one has either size
        fields["vocab_size"] = 250002
    if model_type == "mistral3":
        fields["text_config"] = {"model_type": "ministral3"}
    model_class, ours, theirs = read_by_both(fields)
    assert_same_fields(model_class, ours, theirs)
    if "rope_theta" in model_class.defaults:
        rope = ours.rope_parameters if "gemma3" in model_type else ours.rope
        if "gemma4" in model_type:
            rope = {name: x.rope for name, x in configs_by_type(ours).items()}
        for name, expected in theirs.rope_parameters.items():
            if isinstance(expected, dict):
                assert rope[name]["rope_theta"] == expected["rope_theta"]
                assert rope[name].get("rope_type", "default") == expected["rope_type"]
            else:
                assert (YARN_DEFAULTS | rope).get(name, ours.get(name)) == expected
