"""LoRA, weight updates, sleep and KV connectors with each format.

Tensor shards need processes, and are in tests/runtime/distributed/test_launched.py.
"""

import json

import pytest
import torch
from safetensors.torch import save_file

from stepgraph import LoRARequest
from stepgraph.compile.passes import PASSES
from stepgraph.models.layers.linear import Linear
from tests.engines import DEVICE, engine_of, greedy, run
from tests.marks import slow
from tests.models.quantization.engines import (
    NAMES,
    TOKENS,
    edited,
    fresh_logprobs,
    logprobs_in,
    logprobs_of,
    quantized_llm,
    stored_tensors,
)
from tests.runtime.kv_connectors.test_connectors import in_folder

QUICK = ("auto-round", "ct-int8-static-moe", "ct-mixed", "fp8-block")
each_format = pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in NAMES])
FUSED = {"compilation_config": {"pass_config": dict.fromkeys(PASSES, True)}}
RANK = 4


def add_low_rank_terms(model):
    """Hook a random term onto each linear layer of the blocks. Returns them as PEFT's tensors."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for path, layer in model.named_modules():
        if not (isinstance(layer, Linear) and layer.packable and path.startswith("layers.")):
            continue
        terms = []
        for part in layer.weight_parts(path):
            down = 0.1 * torch.randn(RANK, layer.shape[1], generator=generator)
            up = 0.1 * torch.randn(part.num_rows, RANK, generator=generator)
            tensors[f"base_model.model.model.{part.name}.lora_A.weight"] = down
            tensors[f"base_model.model.model.{part.name}.lora_B.weight"] = up
            terms.append((up @ down).t().to(DEVICE))

        def add_terms(_, inputs, y, terms=terms):
            if isinstance(y, tuple):
                return tuple(part + inputs[0] @ term for part, term in zip(y, terms, strict=True))
            return y + inputs[0] @ terms[0]

        layer.register_forward_hook(add_terms)
    return tensors


def assert_lora_adds_its_terms(name, folder, **arguments):
    with quantized_llm(name, enforce_eager=True, enable_prefix_caching=False) as llm:
        plain = logprobs_of(llm)
        save_file(add_low_rank_terms(engine_of(llm).model), folder / "adapter_model.safetensors")
        adapted = logprobs_of(llm)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with quantized_llm(name, enable_lora=True, max_num_batched_tokens=64, **arguments) as llm:
        outputs = run(
            llm,
            [{"prompt_token_ids": TOKENS}] * 2,
            greedy(1, logprobs=-1, prompt_logprobs=-1),
            lora_request=[None, LoRARequest("a", 1, folder)],
        )
    effect = (adapted - plain).abs().median()
    for output, expected in zip(outputs, (plain, adapted), strict=True):
        error = (logprobs_in(output) - expected).abs().median()
        assert error < effect * (0.2 if DEVICE == "cuda" else 0.01)


@each_format
def test_lora_adds_its_terms_to_the_quantized_layers(name, tmp_path):
    assert_lora_adds_its_terms(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8-block", "ct-mixed"])
def test_a_fused_lora_layer_still_reads_unquantized_inputs(name, tmp_path):
    assert_lora_adds_its_terms(name, tmp_path, **FUSED)


@each_format
def test_updates_and_sleep_give_what_a_new_engine_gives(name, tmp_path):
    changed = {}
    for key, tensor in stored_tensors(name).items():
        if "scale" in key.rpartition(".")[2]:
            changed[key] = tensor * 0.75
        elif key.endswith(("qweight", "weight_packed")) or tensor.itemsize == 1:
            changed[key] = tensor.view(torch.uint8).flip(0).view(tensor.dtype)
    other = edited(name, tmp_path / "other", changed)
    with quantized_llm(name, enable_sleep_mode=True) as llm:
        first = logprobs_of(llm)
        llm.load_weights(stored_tensors(other))
        llm.sleep(1), llm.wake_up()
        second = logprobs_of(llm)
        assert not torch.equal(second, first)
        llm.sleep(2), llm.wake_up()
        llm.reload_weights()
        assert torch.equal(logprobs_of(llm), first)
    assert torch.equal(second, fresh_logprobs(other))


@pytest.mark.parametrize("asked", [None, False])
def test_a_reload_compares_activations_only_if_they_are_quantized(tmp_path, asked):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    dynamic = edited("fp8-tensor", tmp_path / "dynamic", quantization_config=scheme)
    with quantized_llm("fp8-tensor", quantize_activations=asked) as llm:
        before = logprobs_of(llm)
        if asked is None:
            with pytest.raises(ValueError, match="another quantization_config"):
                llm.reload_weights(dynamic)
        else:
            llm.reload_weights(dynamic)
        assert torch.equal(logprobs_of(llm), before)


def test_a_connectors_entries_go_by_activations_and_by_scales(tmp_path):
    def scaled(suffix):
        tensors = stored_tensors("modelopt-kv").items()
        doubled = {key: 2 * x for key, x in tensors if key.endswith(suffix)}
        return edited("modelopt-kv", tmp_path / suffix, doubled)

    arguments = {"kv_transfer_config": in_folder(tmp_path / "store"), "kv_cache_dtype": "fp8"}
    for name, asked, expected in [
        ("modelopt-kv", None, 0),
        (scaled("input_scale"), None, 0),
        (scaled("v_scale"), None, 0),
        ("modelopt-kv", True, 16),
        ("ct-fp8-kv", None, 0),
        ("ct-fp8-kv", False, 0),
    ]:
        with quantized_llm(name, quantize_activations=asked, **arguments) as llm:
            (output,) = run(llm, {"prompt_token_ids": TOKENS}, greedy(1))
        assert output.num_cached_tokens == expected
