"""The recurrent families, quantized as their published checkpoints are."""

import itertools
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from stepgraph.compile.passes import PASSES
from stepgraph.kernels.linear.quantize_reference import PER_BLOCK, STATIC
from stepgraph.models.registry import cached_layers
from tests.checkpoints import (
    QUANTIZED_CHECKPOINTS,
    RECURRENT,
    edit_config,
    logprob_errors,
    reference_model,
    save_checkpoint,
)
from tests.engines import (
    DEVICE,
    ROOT,
    engine_of,
    greedy,
    prompts_of,
    run,
    sampled,
    small_llm,
    tokens_of,
)
from tests.marks import slow
from tests.models.quantization.engines import (
    TOKENS,
    edited,
    expected_logprobs,
    input_schemes,
    logprobs_of,
    quantized_layers,
    quantized_llm,
    stored_scheme,
    stored_tensors,
)
from tests.runtime.speculation.drafters import acceptance
from tests.runtime.speculation.test_learned import draft_of

AUTO_ROUND = "auto-round-qwen3.5"
HEAD_FILE = "model_extra_tensors.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2, "back_off": False}}
ATTENTION_AND_MLP = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
HEADS_LAYERS = ATTENTION_AND_MLP | ({"lm_head"} if torch.cuda.is_available() else set())
QWEN35_LAYERS = ATTENTION_AND_MLP | {"in_proj", "out_proj"}
FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448
INPUT_SCALE = 0.1
WITH_LOGPROBS = greedy(8, logprobs=3, prompt_logprobs=2)


def quantized_in(model):
    modules = model.named_modules()
    return {path.rpartition(".")[2] for path, x in modules if getattr(x, "quantized", None)}


def unpacked(tensors, layer):
    """A symmetric layer's weight, from GPTQ's layout."""
    words = tensors[f"{layer}.qweight"]
    values = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1) - 8
    scales = tensors[f"{layer}.scales"].float()
    return (values * scales.repeat_interleave(len(values) // len(scales), 0)).T.contiguous()


def with_unquantized_head(folder):
    """The same head as plain weights, with its experts stacked as Qwen's own are."""
    packed = load_file(QUANTIZED_CHECKPOINTS / AUTO_ROUND / HEAD_FILE)
    head = {key: x for key, x in packed.items() if key.endswith(".weight")}
    for layer in (key.removesuffix(".qweight") for key in packed if key.endswith(".qweight")):
        head[f"{layer}.weight"] = unpacked(packed, layer)
    experts = "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([head.pop(f"{experts}.{index}.{part}_proj.weight") for index in range(4)])
        for part in ("gate", "up", "down")
    )
    head |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    edited(AUTO_ROUND, folder, head)
    (folder / HEAD_FILE).unlink()
    (folder / INDEX_FILE).unlink()
    return folder


def hot_tokens(llm):
    """At this temperature, even a random head's drafts are often right."""
    params = sampled(36, seed=0, temperature=3)
    return tokens_of(run(llm, {"prompt_token_ids": TOKENS}, params))


def test_autorounds_export_stays_quantized(caplog):
    with quantized_llm(AUTO_ROUND, **MTP) as llm:
        assert quantized_layers(llm).keys() == QWEN35_LAYERS
        assert quantized_in(draft_of(llm).model) == HEADS_LAYERS
        assert (logprobs_of(llm) - expected_logprobs(AUTO_ROUND)["logits"]).abs().max() < 1e-3
    assert "dequantizing" not in caplog.text


def test_its_head_drafts_alike_whether_or_not_it_is_quantized(tmp_path):
    with quantized_llm(AUTO_ROUND) as llm:
        expected = hot_tokens(llm)
    accepted = []
    for folder in (AUTO_ROUND, with_unquantized_head(tmp_path / "model")):
        with quantized_llm(folder, **MTP) as llm:
            assert hot_tokens(llm) == expected
            accepted.append(acceptance(llm))
    assert accepted[0] == accepted[1]
    assert accepted[0][1][-1] > 0


@pytest.mark.slow
def test_it_drafts_when_compiled_and_fused():
    compilation = {"compile_sizes": [3], "pass_config": dict.fromkeys(PASSES, True)}
    with quantized_llm(AUTO_ROUND) as llm:
        expected = hot_tokens(llm)
    with quantized_llm(AUTO_ROUND, compilation_config=compilation, **MTP) as llm:
        assert hot_tokens(llm) == expected
        assert acceptance(llm)[1][-1] > 0


def test_an_index_that_does_not_list_the_whole_file_is_ignored(tmp_path):
    folder = edited(AUTO_ROUND, tmp_path / "model")
    stale = dict.fromkeys(stored_tensors(AUTO_ROUND), "model-00001-of-00002.safetensors")
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": stale}))
    with quantized_llm(folder) as llm:
        assert quantized_layers(llm)


def test_dummy_weights_are_quantized_where_the_exports_are():
    shape = json.loads((ROOT / "bench/shapes/qwen3.5-35b-a3b-int4/config.json").read_text())
    overrides = {"quantization_config": shape["quantization_config"], "hidden_size": 256}
    with quantized_llm(AUTO_ROUND, load_format="dummy", hf_overrides=overrides, **MTP) as llm:
        assert quantized_layers(llm).keys() == QWEN35_LAYERS
        assert quantized_layers(llm)["in_proj"].as_weight().group_size == 128
        assert quantized_in(draft_of(llm).model) == HEADS_LAYERS
        assert logprobs_of(llm).isfinite().all()


def fp8_by_row(weight):
    """This and the next three give a layer's tensors, and the weight that they stand for."""
    # CUDA divides by a constant through its reciprocal, and the last bit decides some roundings.
    scale = (weight.to(DEVICE).abs().amax(-1, keepdim=True) / FLOAT8_MAX).cpu()
    values = (weight / scale).to(FLOAT8)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def fp8_by_tensor(weight):
    scale = weight.abs().max() / FLOAT8_MAX
    values = (weight / scale).to(FLOAT8)
    tensors = {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(INPUT_SCALE)}
    return tensors, values.float() * scale


def fp8_by_block(weight):
    largest = F.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    scales = (largest / FLOAT8_MAX).bfloat16()
    rows, columns = (torch.arange(size) // 128 for size in weight.shape)
    expanded = scales.float()[rows][:, columns]
    values = (weight / expanded).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * expanded


def int4_by_group(weight):
    groups = weight.T.unflatten(0, (-1, 32))
    scales = (groups.abs().amax(1) / 7).half()
    values = (groups / scales[:, None]).round().flatten(0, 1).long() + 8
    words = (values.unflatten(0, (-1, 8)) << torch.arange(0, 32, 4)[:, None]).sum(1).int()
    zeros = torch.full((len(scales), len(weight) // 8), 0x77777777, dtype=torch.int32)
    tensors = {"qweight": words, "qzeros": zeros, "scales": scales}
    return tensors, unpacked({f"x.{suffix}": x for suffix, x in tensors.items()}, "x")


def quantized_and_rounded(source, folder, quantize, exempt, scheme=None):
    """Two copies: one with quantized layers, and one with their values for transformers."""
    quantized, rounded = (load_file(source / "model.safetensors") for _ in range(2))
    for key, weight in list(rounded.items()):
        is_matrix = weight.ndim == 2 or ".block_sparse_moe." in key
        if is_matrix and re.search(r"layers\..*\.weight$", key) and not re.search(exempt, key):
            tensors, rounded[key] = quantize(quantized.pop(key))
            quantized |= {key.removesuffix("weight") + suffix: x for suffix, x in tensors.items()}
    for name, tensors in (("quantized", quantized), ("rounded", rounded)):
        shutil.copytree(source, folder / name)
        contiguous = {key: x.contiguous() for key, x in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors", {"format": "pt"})
    return edit_config(folder / "quantized", quantization_config=scheme), folder / "rounded"


def errors_of(llm, reference):
    (output,) = run(llm, prompts_of(70), WITH_LOGPROBS)
    return logprob_errors(reference, output)


class RoundedInputs(TorchFunctionMode):
    """W8A8 for transformers. Its experts are no modules, so hooks would miss them."""

    def __init__(self, model, exempt, scale_of):
        super().__init__()
        self.scale_of = scale_of
        self.quantized = {
            weight.untyped_storage().data_ptr()
            for name, weight in model.named_parameters()
            if "layers." in name and not re.search(exempt, name)
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and args[1].untyped_storage().data_ptr() in self.quantized:
            scale = self.scale_of(args[0])
            values = (args[0] / scale).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8)
            args = (values.float() * scale, *args[1:])
        return function(*args, **kwargs or {})


def scale_by_token(x):
    return x.abs().amax(-1, keepdim=True) / FLOAT8_MAX


def scale_by_group(x):
    return scale_by_token(x.unflatten(-1, (-1, 128))).repeat_interleave(128, -1).flatten(-2)


def assert_rounds_inputs(llm, rounded, exempt, scale_of):
    """The prompt is short, since one value that rounds the other way stays in the state."""
    (output,) = run(llm, prompts_of(12), greedy(1, prompt_logprobs=5))
    effect = logprob_errors(rounded, output).median()
    with RoundedInputs(reference_model(rounded, "cpu", torch.float32), exempt, scale_of):
        error = logprob_errors(rounded, output).median()
    # Tensor cores sum with less precision, so many of a later layer's inputs round the other way.
    assert error < effect * (1.5 if DEVICE == "cuda" else 0.01)


def save_wide(name, folder):
    """Its large projections fill blocks of 128, and its small ones have 8 or 16 rows."""
    family, fields = RECURRENT[name]
    sizes = {"hidden_size": 256, "head_dim": 64, "num_experts": 4}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}
    for size in ("intermediate", "moe_intermediate", "shared_expert_intermediate"):
        sizes[f"{size}_size"] = 128
    layers = {"num_hidden_layers": 2, "layer_types": fields["layer_types"][:2]}
    return save_checkpoint((family, fields | sizes | layers), folder)


ROUTERS = r"\.gate\.|shared_expert_gate|router"
ROUTERS_AND_SMALL = ROUTERS + r"|in_proj_(a|b|ba)\."
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("name", "exempt"),
    [
        ("qwen3.5-moe", ROUTERS_AND_SMALL),
        slow("qwen3.5", ROUTERS),
        slow("qwen3-next", ROUTERS_AND_SMALL),
        slow("qwen3-next", ROUTERS),
    ],
    ids=["qwen3.5-moe", "qwen3.5-with-a-and-b", "qwen3-next", "qwen3-next-with-ba"],
)
def test_block_fp8(tmp_path, caplog, name, exempt):
    source = save_wide(name, tmp_path / "source")
    folder, rounded = quantized_and_rounded(source, tmp_path, fp8_by_block, exempt, BLOCKS)
    with small_llm(folder, quantize_activations=False) as llm:
        assert errors_of(llm, rounded).max() < 1e-3
    with small_llm(folder) as llm:
        assert list(input_schemes(llm).values()) == [PER_BLOCK] * len(QWEN35_LAYERS)
        assert_rounds_inputs(llm, rounded, ROUTERS_AND_SMALL, scale_by_group)
    assert "dequantizing" not in caplog.text


@pytest.mark.slow
def test_block_fp8_experts_stacked_as_in_transformers_modules(tmp_path):
    source = save_wide("qwen3.5-moe", tmp_path / "source")
    folder, rounded = quantized_and_rounded(source, tmp_path, fp8_by_block, ROUTERS, BLOCKS)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    layers = {key.partition(".0.up_proj")[0] for key in tensors if ".experts.0.up_proj" in key}
    assert layers
    stacked = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for layer, name, suffix in itertools.product(layers, stacked, ("", "_scale_inv")):
        experts = []
        while f"{layer}.{len(experts)}.{stacked[name][0]}.weight{suffix}" in tensors:
            parts = [f"{layer}.{len(experts)}.{part}.weight{suffix}" for part in stacked[name]]
            experts.append(torch.cat([tensors.pop(part) for part in parts]))
        tensors[f"{layer}.{name}{suffix}"] = torch.stack(experts)
    save_file(tensors, folder / "model.safetensors")
    with small_llm(folder, quantize_activations=False) as llm:
        assert errors_of(llm, rounded).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "exempt", "expected"),
    [
        ("qwen3.5-moe", ROUTERS, QWEN35_LAYERS),
        # As in Qwen's GPTQ-Int4, which has only its routed experts quantized.
        slow("qwen3.5-moe", ROUTERS + "|attn|shared_expert", {"gate_up_proj", "down_proj"}),
        slow("qwen3-next", ROUTERS, ATTENTION_AND_MLP | {"in_proj_qkvz", "out_proj"}),
    ],
    ids=["with-a-and-b", "only-experts", "with-ba"],
)
def test_int4_in_other_layers(tmp_path, caplog, name, exempt, expected):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    source = save_wide(name, tmp_path / "source")
    folder, rounded = quantized_and_rounded(source, tmp_path, int4_by_group, exempt, scheme)
    with small_llm(folder) as llm:
        assert quantized_layers(llm).keys() == expected
        assert errors_of(llm, rounded).max() < 1e-3
    assert "dequantizing" not in caplog.text


def test_nemotron_h_from_modelopt(checkpoint, tmp_path):
    """NVIDIA leaves attention in 16 bits, and names the scheme in a file of its own."""
    exempt = ROUTERS + r"|\.[qkvo]_proj"
    source = checkpoint("nemotron-h")
    folder, rounded = quantized_and_rounded(source, tmp_path, fp8_by_tensor, exempt)
    scheme = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(scheme))
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    tensors["backbone.layers.2.mixer.k_proj.k_scale"] = torch.tensor(0.25)
    tensors["backbone.layers.2.mixer.v_proj.v_scale"] = torch.tensor(0.5)
    save_file(tensors, folder / "model.safetensors")
    with small_llm(folder, quantize_activations=False) as llm:
        assert errors_of(llm, rounded).max() < 1e-3
    with small_llm(folder) as llm:
        layers = ("in_proj", "out_proj", "gate_up_proj", "up_proj", "down_proj")
        assert input_schemes(llm) == dict.fromkeys(layers, STATIC)
        assert_rounds_inputs(llm, rounded, exempt, lambda x: INPUT_SCALE)
    with small_llm(folder, kv_cache_dtype="fp8", quantize_activations=False) as llm:
        assert [x.kv_scales.tolist() for x in cached_layers(engine_of(llm).model)] == [[0.25, 0.5]]
        assert 1e-4 < errors_of(llm, rounded).median() < 0.05


@pytest.mark.parametrize("name", ["granite-h", slow("granitemoe")])
def test_granites_stacked_experts_with_stacked_scales(checkpoint, tmp_path, name):
    scheme = stored_scheme("ct-fp8-channel")
    folder, rounded = quantized_and_rounded(checkpoint(name), tmp_path, fp8_by_row, ROUTERS, scheme)
    assert any("moe.input_linear.weight_scale" in key for key in stored_tensors(folder))
    with small_llm(folder, quantize_activations=False) as llm:
        assert "gate_up_proj" in quantized_layers(llm)
        assert errors_of(llm, rounded).max() < 1e-3


@pytest.mark.parametrize("name", [x if x == "mamba" else slow(x) for x in RECURRENT])
def test_quantizing_while_loading(checkpoint, tmp_path, name):
    exempt = ROUTERS + "|in_proj_ba|x_proj|dt_proj"
    _, rounded = quantized_and_rounded(checkpoint(name), tmp_path, fp8_by_row, exempt)
    with small_llm(checkpoint(name), quantization="fp8", quantize_activations=False) as llm:
        assert errors_of(llm, rounded).max() < 1e-3
    with small_llm(checkpoint(name), quantization="fp8") as llm:
        assert_rounds_inputs(llm, rounded, exempt, scale_by_token)
