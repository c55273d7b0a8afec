"""Quantized activations: which layers get them, with which scales, and when none do."""

import dataclasses

import pytest
import torch

from stepgraph import Platform, compilation_counter
from stepgraph.compile.passes import PASSES
from stepgraph.config import EngineConfig
from stepgraph.kernels import platforms
from stepgraph.models import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.quantization.loader import QuantizedLoader
from stepgraph.models.quantization.schemes import find_scheme
from stepgraph.models.registry import build_model, find_model_class
from stepgraph.models.sharding.tensor_parallel import RankGroup, shard_blocks, shard_experts
from stepgraph.runtime.planning.choices import Choices
from stepgraph.runtime.planning.quantization import choose_cache_dtype, choose_quantization
from tests.checkpoints import QUANTIZED_CHECKPOINTS
from tests.engines import DEVICE, engine_of, greedy, prompts_of, run, small_llm
from tests.marks import slow
from tests.models.quantization.engines import (
    NAMES,
    edited,
    expected_logprobs,
    explanation,
    fresh_logprobs,
    input_schemes,
    logprobs_of,
    quantized_layers,
    quantized_llm,
    stored_scheme,
    stored_tensors,
    with_blocks_of_128,
)

W8A8_NAMES = [name for name in NAMES if "w8a8_logits" in expected_logprobs(name)]
ATTENTION = "model.layers.0.self_attn"
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
ADVICE = "pass quantize_activations=False"


def choice_of(llm):
    return engine_of(llm).plan.choices["quantize_activations"]


@pytest.mark.parametrize("name", W8A8_NAMES)
def test_each_scheme_gives_the_logprobs_of_its_librarys_fake_quantization(name):
    expected = expected_logprobs(name)
    effect = (expected["w8a8_logits"] - expected["logits"]).abs().median()
    error = (fresh_logprobs(name) - expected["w8a8_logits"]).abs().median()
    # Tensor cores sum with less precision, so some of a later layer's inputs round the other way.
    assert error < effect * (0.5 if DEVICE == "cuda" else 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-block", "ct-int8-static-moe", "ct-mixed"])
def test_compiled_and_fused(name):
    expected = expected_logprobs(name)
    effect = (expected["w8a8_logits"] - expected["logits"]).abs().median()
    found = fresh_logprobs(name, compilation_config={"pass_config": dict.fromkeys(PASSES, True)})
    assert (found - expected["w8a8_logits"]).abs().median() < effect / 2


def test_deepseeks_layers_and_experts_quantize_by_group():
    with quantized_llm("fp8-deepseek") as llm:
        assert set(input_schemes(llm).values()) == {"group"}
        error = (logprobs_of(llm) - expected_logprobs("fp8-deepseek")["logits"]).abs().median()
    assert 1e-3 < error < 0.3


def test_each_config_group_has_its_own_activations():
    with quantized_llm("ct-mixed") as llm:
        formats = {name: x.as_weight().format for name, x in quantized_layers(llm).items()}
        assert input_schemes(llm) == {
            "qkv_proj": "token",
            "o_proj": "static",
            "gate_up_proj": "",
            "down_proj": "",
        }
        assert "a scale for each token, static scales" in explanation(llm)
    assert list(formats.values()) == ["fp8", "int8", "fp8", "int4"]


def test_layers_that_run_as_one_gemm_must_have_the_same_activations(tmp_path):
    scheme = stored_scheme("ct-mixed")
    scheme["config_groups"]["group_2"]["targets"] = ["re:.*gate_proj"]
    folder = edited("ct-mixed", tmp_path / "model", quantization_config=scheme)
    with pytest.raises(ValueError, match=f"up_proj differs in its input_activations.*{ADVICE}"):
        quantized_llm(folder)
    found = fresh_logprobs(folder, quantize_activations=False)
    torch.testing.assert_close(found, expected_logprobs("ct-mixed")["logits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("asked", "scheme"), [(None, "token"), (True, "token"), (False, "")])
def test_quantizing_while_loading(checkpoint, asked, scheme):
    with small_llm(checkpoint("mixtral"), quantization="fp8", quantize_activations=asked) as llm:
        assert set(input_schemes(llm).values()) == {scheme}
        assert all(held.scales.shape[-1] == 1 for held in quantized_layers(llm).values())
        assert choice_of(llm).value == str(bool(scheme))


def test_true_needs_a_scheme_with_activations(tiny):
    with pytest.raises(ValueError, match="quantize_activations=True needs quantized weights"):
        small_llm(tiny, quantize_activations=True)
    with pytest.raises(ValueError, match="the scheme quantizes only weights"):
        quantized_llm("gptq-int8", quantize_activations=True)
    with pytest.raises(ValueError, match="quantize_activations must be"):
        small_llm(tiny, quantize_activations="no")


def with_activations(name, weights=None, outputs=None, **inputs):
    scheme = stored_scheme(name)
    (group,) = scheme["config_groups"].values()
    group["input_activations"] = (group["input_activations"] or {}) | inputs
    group["output_activations"] = outputs
    group["weights"] |= weights or {}
    return scheme


@pytest.mark.parametrize(
    ("name", "scheme", "message"),
    [
        ("ct-int8", with_activations("ct-int8", symmetric=False), "symmetric=False"),
        ("ct-int8", with_activations("ct-int8", num_bits=4), "int4 input_activations for int8"),
        ("ct-int8", with_activations("ct-int8", type="float"), "float8 input_activations for int8"),
        ("ct-int8", with_activations("ct-int8", dynamic="local"), "dynamic='local'"),
        ("ct-int8", with_activations("ct-int8", dynamic=False), "static.*strategy='token'"),
        ("ct-int8", with_activations("ct-int8", outputs={"num_bits": 8}), "output_activations"),
        ("ct-int4", with_activations("ct-int4", num_bits=8), "int8 input_activations for int4"),
        ("ct-int8-packed", with_activations("ct-int8-packed", dynamic=True), "weights with symm"),
        ("ct-fp8-block", with_activations("ct-fp8-block", group_size=64), "in groups of 64"),
        ("fp8-tensor", {"quant_method": "fp8", "activation_scheme": "mx"}, "activation_scheme="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_activations_that_cannot_be_followed_are_refused_and_the_weights_run(name, scheme, message):
    overrides = {"hf_overrides": {"quantization_config": scheme}}
    with pytest.raises(ValueError, match=f"{message}.*{ADVICE}"):
        quantized_llm(name, **overrides)
    found = fresh_logprobs(name, quantize_activations=False, **overrides)
    torch.testing.assert_close(found, expected_logprobs(name)["logits"], atol=1e-3, rtol=0)


def test_a_checkpoint_with_fbgemms_bound_runs_weight_only():
    name = "ct-fp8-channel"
    scheme = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    overrides = {"hf_overrides": {"quantization_config": scheme}}
    found = fresh_logprobs(name, quantization="fbgemm_fp8", **overrides)
    torch.testing.assert_close(found, expected_logprobs(name)["logits"], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match=r"cannot be followed.*activation_scale_ub=1200"):
        quantized_llm(name, quantize_activations=True, **overrides)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"input_scale": None}, "lacks 'input_scale'"),
        ({"input_scale": torch.tensor(0.0)}, "input_scale is 0.0"),
        ({"input_scale": torch.tensor(torch.nan)}, "input_scale is nan"),
        ({"input_scale": torch.ones(2)}, "is not one number"),
        ({"input_zero_point": torch.tensor(3)}, "input_zero_point is not 0"),
    ],
)
def test_a_bad_static_scale_is_named(tmp_path, tensors, message):
    tensors = {f"{ATTENTION}.k_proj.{suffix}": x for suffix, x in tensors.items()}
    with pytest.raises(ValueError, match=f"k_proj as W8A8: .*{message}.*{ADVICE}"):
        quantized_llm(edited("fp8-tensor", tmp_path / "model", tensors))


@pytest.mark.parametrize("scale", [None, torch.tensor(0.0), torch.tensor(torch.nan)])
def test_an_uncalibrated_expert_takes_the_others_scale(tmp_path, scale):
    name = "ct-int8-static-moe"
    keys = [key for key in stored_tensors(name) if "experts" in key and "input_scale" in key]
    of_one = [key for key in keys if "experts.1." in key]
    smallest = edited(name, tmp_path / "smallest", dict.fromkeys(of_one, torch.tensor(1e-9)))
    uncalibrated = edited(name, tmp_path / "one", dict.fromkeys(of_one, scale))
    assert torch.equal(fresh_logprobs(uncalibrated), fresh_logprobs(smallest))
    with pytest.raises(ValueError, match=f"no expert of its layer has an input_scale.*{ADVICE}"):
        quantized_llm(edited(name, tmp_path / "all", dict.fromkeys(keys, scale)))


def test_an_update_cannot_take_the_experts_static_scales_away(tmp_path):
    name = "ct-int8-static-moe"
    experts = {key: x for key, x in stored_tensors(name).items() if ".experts." in key}
    scales = [key for key in experts if "input_scale" in key]
    with quantized_llm(name) as llm:
        before = logprobs_of(llm)
        with pytest.raises(ValueError, match="lacks 'input_scale'"):
            llm.load_weights({key: x for key, x in experts.items() if key not in scales})
        with pytest.raises(ValueError, match="no expert of its layer"):
            llm.load_weights(experts | dict.fromkeys(scales, torch.tensor(0.0)))
        with pytest.raises(ValueError, match="no expert of its layer"):
            llm.reload_weights(edited(name, tmp_path / "none", dict.fromkeys(scales)))
        assert torch.equal(logprobs_of(llm), before)

        of_one = [key for key in scales if "experts.1." in key]
        uncalibrated = edited(name, tmp_path / "one", dict.fromkeys(of_one))
        llm.reload_weights(uncalibrated)
        assert torch.equal(logprobs_of(llm), fresh_logprobs(uncalibrated))


def test_a_reload_after_sleep_keeps_the_static_scale_of_a_pushed_part():
    part = f"{ATTENTION}.v_proj."
    tensors = {key: x for key, x in stored_tensors("fp8-tensor").items() if key.startswith(part)}
    with quantized_llm("fp8-tensor", enable_sleep_mode=True) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.load_weights(tensors | {f"{part}input_scale": torch.tensor(2.0)})
        llm.reload_weights()
        assert quantized_layers(llm)["qkv_proj"].input_scale.item() == 2.0


def test_transformers_name_for_a_static_scale(tmp_path):
    scales = {key: x for key, x in stored_tensors("fp8-tensor").items() if "input_scale" in key}
    renamed = {key.replace("input_scale", "activation_scale"): x for key, x in scales.items()}
    folder = edited("fp8-tensor", tmp_path / "model", dict.fromkeys(scales) | renamed)
    assert torch.equal(fresh_logprobs(folder), fresh_logprobs("fp8-tensor"))


@pytest.mark.parametrize(
    ("name", "part", "merged"),
    [
        ("fp8-tensor", f"{ATTENTION}.k_proj.", "qkv_proj"),
        ("ct-int8-static-moe", "model.layers.0.mlp.experts.2.up_proj.", "gate_up_proj"),
    ],
)
def test_a_merged_layer_keeps_the_largest_static_scale_through_updates(name, part, merged):
    tensors = {key: x for key, x in stored_tensors(name).items() if key.startswith(part)}
    scale_name = f"{part}input_scale"
    with quantized_llm(name) as llm:
        scale = quantized_layers(llm)[merged].input_scale
        loaded = scale.item()
        assert (scale.shape, scale.dtype) == ((1,), torch.float32)
        for given, expected in [(2.0, 2.0), (1e-6, loaded)]:
            llm.load_weights(tensors | {scale_name: torch.tensor(given)})
            assert scale.item() == expected
        with pytest.raises(ValueError, match="must be positive"):
            llm.load_weights(tensors | {scale_name: torch.tensor(-1.0)})
        with pytest.raises(ValueError, match="all its quantized tensors"):
            llm.load_weights({scale_name: torch.tensor(1.0)})
        assert scale.item() == loaded


def dummy_input_schemes(folder, num_ranks, **fields):
    """Of the last rank's shard."""
    config = ModelConfig(Checkpoint(str(folder)).config() | WIDE | fields, max_model_len=8)
    model_class = find_model_class(config, "auto")
    model = build_model(model_class, ModelConfig(model_class.read_config(config).fields, 8))
    scheme = find_scheme(config, None)
    ranks = RankGroup(tuple(range(num_ranks)), num_ranks - 1)
    shard_blocks(model, ranks, None, scheme)
    shard_experts(model, ranks, None, scheme)
    QuantizedLoader(scheme, torch.device("cpu"), "torch").randomize(model, torch.Generator())
    layers = {path: getattr(x, "quantized", None) for path, x in model.named_modules()}
    return {path.rpartition(".")[2]: x.input_scheme for path, x in layers.items() if x}


@pytest.mark.parametrize(
    ("num_ranks", "fields", "by_group"),
    [
        (1, {}, set()),
        (2, {}, set()),
        # Each rank has 64 rows of a part, also of o_proj, whose inputs cannot be sharded.
        (4, {"moe_intermediate_size": 512}, {"qkv_proj", "o_proj"}),
        (1, {"num_key_value_heads": 1}, {"qkv_proj"}),  # v_proj starts within a block
        (1, {"moe_intermediate_size": 192}, {"gate_up_proj"}),
    ],
)
def test_blocks_are_promised_only_where_they_stay_aligned(checkpoint, num_ranks, fields, by_group):
    folder = checkpoint("qwen3-moe")
    schemes = dummy_input_schemes(folder, num_ranks, quantization_config=BLOCKS, **fields)
    assert len(schemes) == 4
    assert schemes == {name: "group" if name in by_group else "block" for name in schemes}


@pytest.mark.parametrize("block", [[1, 128], [64, 128], [128, 64]])
def test_other_blocks_go_by_group(checkpoint, block):
    scheme = BLOCKS | {"weight_block_size": block}
    schemes = dummy_input_schemes(checkpoint("qwen3-moe"), 1, quantization_config=scheme)
    assert set(schemes.values()) == {"group"}


def test_a_checkpoint_with_blocks_of_128_gives_what_it_gives_by_group(tmp_path):
    folder = with_blocks_of_128(tmp_path / "model")
    results = {}
    for height, scheme in [(128, "block"), (1, "group")]:
        overrides = {"quantization_config": BLOCKS | {"weight_block_size": [height, 128]}}
        with quantized_llm(folder, hf_overrides=overrides) as llm:
            assert set(input_schemes(llm).values()) == {scheme}
            results[scheme] = logprobs_of(llm)
    effect = (results["group"] - fresh_logprobs(folder, quantize_activations=False)).abs().median()
    assert (results["block"] - results["group"]).abs().median() < effect / 2

    by_row = {f"{ATTENTION}.v_proj.weight_scale_inv": torch.rand(256, 2)}
    with pytest.raises(ValueError, match="q_proj or a layer merged with it differ within a block"):
        quantized_llm(edited(folder, tmp_path / "by row", by_row))


def test_an_update_whose_scales_differ_within_a_block_is_refused():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "quantization_config": BLOCKS}
    name = "model.layers.0.mlp.down_proj.weight"
    weight = {name: torch.ones(128, 256).to(torch.float8_e4m3fn)}
    with quantized_llm("fp8-tensor", load_format="dummy", hf_overrides=sizes) as llm:
        held = quantized_layers(llm)["down_proj"]
        assert held.input_scheme == "block"
        llm.load_weights(weight | {f"{name}_scale_inv": torch.tensor([[1.0, 2.0]])})
        with pytest.raises(ValueError, match="down_proj differ within a block of 128 rows"):
            llm.load_weights(weight | {f"{name}_scale_inv": torch.rand(128, 2)})
        assert held.scales.tolist() == [[1.0, 2.0]] * 128


@pytest.mark.parametrize("name", ["fp8-block", "fp8-tensor", "ct-int8", "ct-int8-static-moe"])
def test_dummy_weights_run_and_then_take_the_checkpoints(name):
    with quantized_llm(name, load_format="dummy") as llm:
        assert all(input_schemes(llm).values())
        dummy = logprobs_of(llm)
        assert dummy.isfinite().all() and dummy.std() > 0.01
        llm.load_weights(stored_tensors(name))
        assert torch.equal(logprobs_of(llm), fresh_logprobs(name))


def plan_for(name, capability, monkeypatch, **arguments):
    """The scheme and the choices for Triton on a GPU of this compute capability."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    folder = str(QUANTIZED_CHECKPOINTS / name)
    choices = Choices()
    given = EngineConfig(model=folder, **arguments), ModelConfig(Checkpoint(folder).config())
    scheme = choose_quantization(*given, "triton", torch.device("cuda"), choices)
    choose_cache_dtype(*given, "triton", torch.device("cuda"), torch.float16, choices)
    return scheme.quantizes_activations, choices["quantize_activations"].reason


def test_fp8_is_weight_only_before_compute_capability_8_9(monkeypatch):
    pytest.importorskip("triton")
    reason = "W8A8 in FP8 needs compute capability 8.9, and the GPU has 8.6"
    assert plan_for("fp8-block", (8, 6), monkeypatch) == (False, reason)
    assert plan_for("fp8-block", (8, 9), monkeypatch)[0]
    assert plan_for("ct-int8", (8, 0), monkeypatch)[0]
    with pytest.raises(ValueError, match=f"quantize_activations=True cannot be followed: {reason}"):
        plan_for("fp8-block", (8, 6), monkeypatch, quantize_activations=True)
    with pytest.raises(ValueError, match=r"an FP8 KV cache needs compute capability 8\.9"):
        plan_for("ct-int8", (8, 0), monkeypatch, kv_cache_dtype="fp8")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ct-int8", "fp8-tensor"])
def test_batch_invariant_gives_the_weight_only_logprobs(name):
    found = fresh_logprobs(name, batch_invariant=True, compilation_config=3)
    torch.testing.assert_close(found, expected_logprobs(name)["logits"], atol=1e-3, rtol=0)


def test_batch_invariant_is_weight_only(monkeypatch):
    pytest.importorskip("triton")
    is_w8a8, reason = plan_for("ct-int8", (9, 0), monkeypatch, batch_invariant=True)
    assert not is_w8a8 and "batch_invariant" in reason
    with pytest.raises(ValueError, match="cannot be followed: batch_invariant"):
        quantized_llm("ct-int8", batch_invariant=True, quantize_activations=True)


@pytest.mark.parametrize("operation", ["project", slow("add_and_project"), "mix_experts"])
def test_a_platform_with_its_own_gemms_gets_w8a8_only_if_it_says_so(operation, monkeypatch):
    reference = getattr(Platform(), operation)
    older = Platform(**{operation: lambda *arguments: reference(*arguments)})
    monkeypatch.setattr(platforms, "_registered", dict(platforms._registered))
    platforms.register_platform("older", older)
    platforms.register_platform("newer", dataclasses.replace(older, supports_w8a8=True))
    with quantized_llm("ct-fp8-moe", platform="older") as llm:
        assert not any(input_schemes(llm).values())
        assert "does not set supports_w8a8" in explanation(llm)
    with pytest.raises(ValueError, match="cannot be followed: platform 'older'"):
        quantized_llm("ct-fp8-moe", platform="older", quantize_activations=True)
    with pytest.raises(ValueError, match="has INT8 weights, and platform 'older'"):
        quantized_llm("auto-round", platform="older")
    with quantized_llm("ct-int8-static-moe", platform="newer") as llm:
        assert all(input_schemes(llm).values())


@pytest.mark.parametrize(
    ("target_asks", "draft_asks", "expected"),
    [(None, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_a_draft_model_follows_its_own_setting_or_else_the_targets_false(
    tiny, target_asks, draft_asks, expected
):
    drafting = {"model": tiny, "quantization": "fp8", "quantize_activations": draft_asks}
    target = {"quantization": "fp8", "quantize_activations": target_asks}
    with small_llm(tiny, speculative_config=drafting, **target) as llm:
        (draft,) = (x.draft for x in engine_of(llm).builders if getattr(x, "draft", None))
        assert bool(draft.model.layers[0].mlp.down_proj.quantized.input_scheme) == expected
        assert run(llm, prompts_of(9), greedy(4))[0].outputs[0].finish_reason == "length"


@pytest.mark.slow
def test_the_compile_cache_tells_w8a8_from_weight_only(tmp_path):
    compiled = {"compilation_config": {"mode": 3, "cache_dir": tmp_path}}
    for asked, num_traces in [(True, 1), (False, 1), (True, 0), (False, 0)]:
        with compilation_counter.expect(num_graphs_seen=num_traces):
            found = fresh_logprobs("fp8-block", quantize_activations=asked, **compiled)
        error = (found - expected_logprobs("fp8-block")["logits"]).abs().max()
        assert (error > 1e-3) == asked
