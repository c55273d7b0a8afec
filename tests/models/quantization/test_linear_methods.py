"""The linear methods through their own interface, without an engine."""

import json

import pytest
import torch
from safetensors.torch import load_file

from stepgraph import Platform
from stepgraph.kernels import platforms
from stepgraph.kernels.linear import projection_reference
from stepgraph.kernels.linear.weight import dequantize
from stepgraph.models import Linear, ModelConfig
from stepgraph.models.layers.linear import QuantizedWeight
from stepgraph.models.quantization.schemes import find_scheme
from stepgraph.models.sharding.layer_shard import INPUT_AXIS, OUTPUT_AXIS, LayerShard
from tests.checkpoints import QUANTIZED_CHECKPOINTS

FORMATS = {
    "awq": "int4",
    "gptq": "int4",
    "gptq-act-order": "int4",
    "ct-int4-asymmetric": "int4",
    "auto-round": "int4",
    "auto-round-awq": "int4",
    "gptq-int8": "int8",
    "ct-int8": "int8",
    "ct-int8-packed": "int8",
    "modelopt-channel": "fp8",
    "ct-fp8-tensor": "fp8",
    "fp8-block": "fp8",
    "fp8-tensor": "fp8",
}
LAYER = "model.layers.0.mlp.down_proj."


def scheme_of(name):
    fields = json.loads((QUANTIZED_CHECKPOINTS / name / "config.json").read_text())
    return find_scheme(ModelConfig(fields), None)


def method_and_tensors(name):
    stored = load_file(QUANTIZED_CHECKPOINTS / name / "model.safetensors")
    tensors = {key.removeprefix(LAYER): x for key, x in stored.items() if key.startswith(LAYER)}
    return scheme_of(name).method_for(LAYER[:-1], tensors), tensors


@pytest.mark.parametrize("name", FORMATS)
def test_a_platform_receives_four_tensors_and_their_format(name, monkeypatch):
    received = []

    def project(x, norm, projection):
        received.append(projection.weight)
        return projection_reference.project(x, norm, projection)

    monkeypatch.setattr(platforms, "_registered", dict(platforms._registered))
    platforms.register_platform(f"recording {name}", Platform(project=project))
    method, tensors = method_and_tensors(name)
    weight = method.read(tensors)
    layer = Linear(weight.in_features, weight.num_rows)
    method.install(layer, QuantizedWeight(weight, f"recording {name}"))

    x = torch.randn(2, 3, weight.in_features)
    torch.testing.assert_close(layer(x), x @ dequantize(weight, torch.float32).t())
    data, scales, zeros, order = received[0]
    assert data is weight.data and scales is weight.scales
    assert zeros is weight.zeros and order is weight.order
    assert received[0].format == method.weight_format == FORMATS[name]


@pytest.mark.parametrize("axis", [OUTPUT_AXIS, INPUT_AXIS])
@pytest.mark.parametrize("name", FORMATS)
def test_a_shards_tensors_load_as_a_slice_of_the_whole(name, axis):
    method, tensors = method_and_tensors(name)
    whole = dequantize(method.read(tensors), torch.float32)
    size = whole.shape[axis]
    if axis == INPUT_AXIS and name in ("gptq-act-order", "gptq-int8"):
        assert not method.can_shard_inputs(size, num_ranks=2)
        return
    shard = LayerShard(axis, size, ((size // 2, size),))
    expected = whole.chunk(2, axis)[1]
    local = {suffix: method.shard(shard, suffix, tensor) for suffix, tensor in tensors.items()}
    assert torch.equal(dequantize(method.load(local, *expected.shape), torch.float32), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_a_dummy_weight_has_the_format_and_shape_of_its_layer(name):
    method = scheme_of(name).main_method
    weight = method.random_weight((3, 16, 256), torch.device("cpu"), torch.Generator())
    assert weight.of_expert(2).format == FORMATS[name]
    values = dequantize(weight.of_expert(2), torch.float32)
    assert values.shape == (16, 256)
    assert values.std() == pytest.approx(0.02, rel=0.25)  # as unquantized dummy weights have


def test_config_groups_go_by_name_then_regular_expression_then_class():
    def group(targets, **inputs):
        fp8 = {"type": "float", "num_bits": 8}
        weights = fp8 | {"strategy": "channel"}
        return {
            "targets": targets,
            "weights": weights,
            "input_activations": inputs and fp8 | inputs,
        }

    def scheme_with(*groups):
        fields = {
            "quant_method": "compressed-tensors",
            "config_groups": dict(zip("abc", groups, strict=False)),
        }
        return find_scheme(ModelConfig({"quantization_config": fields}), None)

    by_name = group(["model.a.proj"], dynamic=False)
    by_pattern = group([r"re:model\.[ab]\."])
    scheme = scheme_with(by_pattern, group(["Linear"], dynamic=True), by_name)
    _, tensors = method_and_tensors("ct-fp8-tensor")
    found = [scheme.method_for(f"model.{x}.proj", tensors).input_scheme for x in "abc"]
    assert found == ["static", "", "token"]
    assert scheme.main_method.input_scheme == "token"
    with pytest.raises(ValueError, match=r"model\.c\.proj is quantized, and is no target"):
        scheme_with(by_name, by_pattern).method_for("model.c.proj", tensors)
    with pytest.raises(ValueError, match="is no regular expression"):
        scheme_with(group(["re:("]))
