import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from stepgraph import LoRARequest, compilation_counter
from stepgraph.runtime.lora.files import Adapter
from stepgraph.runtime.lora.slots import LoRAManager
from tests.checkpoints import QUANTIZED_CHECKPOINTS
from tests.engines import DEVICE, engine_of, greedy, metric, prompts_of, run, small_llm, tokens_of
from tests.runtime.lora.adapters import BLOCKS, KINDS, error_against_peft, save_adapter
from tests.runtime.speculation.drafters import acceptance, speculating

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20}
WITH_LOGPROBS = greedy(8, logprobs=2, prompt_logprobs=2)


@pytest.fixture(scope="module")
def engine(tiny):
    with small_llm(tiny, **LORA) as llm:
        yield llm


def assert_a_mixed_batch_matches_peft(llm, base, adapters):
    loras = [*adapters.values(), None, *adapters.values()]
    prompts = prompts_of(5, 70, 1, 33, 20, 9, 2, 40, 17)
    outputs = run(llm, prompts, WITH_LOGPROBS, lora_request=loras)
    assert [output.lora_request for output in outputs] == loras
    assert max(error_against_peft(base, output) for output in outputs) < 1e-3


def test_more_adapters_than_slots_and_none_in_one_batch_match_peft(engine, tiny, adapters):
    assert_a_mixed_batch_matches_peft(engine, tiny, adapters)


@pytest.mark.parametrize(
    "compilation",
    [
        {"pass_config": {f"fuse_{x}": True for x in ("projections", "adapters", "residuals")}},
        pytest.param({"cudagraph_mode": "PIECEWISE"}, marks=pytest.mark.gpu),
        pytest.param({"mode": 2}, marks=pytest.mark.gpu),
    ],
    ids=["fused", "piecewise graphs", "traced once"],
)
@pytest.mark.slow
def test_compiled_adapters_match_peft_and_never_recompile(tiny, adapters, compilation):
    options = {"enable_prompt_embeds": True, "enable_sleep_mode": True, "max_num_seqs": 4}
    with small_llm(tiny, compilation_config=compilation, **LORA | options) as llm:
        llm.warmup()
        with compilation_counter.expect(num_inductor_compiles=0, num_cudagraph_captured=0):
            assert_a_mixed_batch_matches_peft(llm, tiny, adapters)
            llm.sleep(2), llm.wake_up(), llm.reload_weights()
            assert_a_mixed_batch_matches_peft(llm, tiny, adapters)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc", "wte", "wpe"]),
        ("gemma2", ["embed_tokens", "lm_head", "q_proj"]),
        ("deepseek-v2-lite", ["q_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("phi3", ["embed_tokens", "lm_head", "qkv_proj", "down_proj"]),
    ],
)
def test_other_families_match_peft(checkpoint, tmp_path, name, targets):
    base = checkpoint(name)
    lora = save_adapter(base, tmp_path, r=4, target_modules=targets)
    with small_llm(base, enable_lora=True) as llm:
        outputs = run(llm, prompts_of(40, 7), WITH_LOGPROBS, lora_request=[lora, None])
    assert max(error_against_peft(base, output) for output in outputs) < 1e-3


def test_over_a_quantized_base_it_matches_peft_over_the_same_values(tiny, adapters, tmp_path):
    rounded = shutil.copytree(tiny, tmp_path / "rounded")
    weights = load_file(tiny / "model.safetensors", DEVICE)  # a GPU rounds division differently
    for name in (name for name in weights if name.split(".")[-2] in BLOCKS):
        scale = weights[name].abs().amax(1, keepdim=True) / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn).float() * scale
    save_file(weights, rounded / "model.safetensors")
    with small_llm(tiny, quantization="fp8", quantize_activations=False, **LORA) as llm:
        assert_a_mixed_batch_matches_peft(llm, rounded, adapters)


def test_over_four_bits_an_adapter_applies_to_its_own_requests_alone(tmp_path):
    base = QUANTIZED_CHECKPOINTS / "awq"
    size = json.loads((base / "config.json").read_text())["hidden_size"]
    layer = "base_model.model.model.layers.0.mlp.down_proj"
    inner = load_file(base / "model.safetensors")[f"{layer[17:]}.qweight"].shape[0]
    matrices = {"A": torch.full((2, inner), 0.1), "B": torch.linspace(-1, 1, 2 * size).view(-1, 2)}
    weights = {f"{layer}.lora_{name}.weight": x for name, x in matrices.items()}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}', encoding="utf-8-sig")
    requests = [{"prompt_token_ids": [3, 4, 5]}] * 2, greedy(logprobs=0)
    with small_llm(base, skip_tokenizer_init=True, max_model_len=32, enable_lora=True) as llm:
        plain = run(llm, *requests)[0]
        mixed = run(llm, *requests, lora_request=[None, LoRARequest("a", 1, tmp_path)])
    sums = [x.outputs[0].cumulative_logprob for x in (plain, *mixed)]
    assert sums[0] == pytest.approx(sums[1], abs=1e-3) != sums[2]


def test_requests_for_a_loaded_adapter_pass_those_that_wait_for_a_slot(engine, adapters):
    loras = [adapters[name] for name in ("blocks", "sparse", "ends") * 3]
    outputs = run(engine, prompts_of(*[3] * 9), greedy(5), lora_request=loras)
    first_end = min(output.metrics.finished_time for output in outputs)
    early = [output.metrics.first_scheduled_time < first_end for output in outputs]
    assert early == [True, True, False] * 3


def test_the_least_recently_used_slot_is_overwritten(engine, adapters, monkeypatch):
    (slots,) = [x for x in engine_of(engine).core.features if isinstance(x, LoRAManager)]
    for name in ("blocks", "sparse"):
        run(engine, prompts_of(3), greedy(1), lora_request=adapters[name])
    loads, load = [], slots._load
    monkeypatch.setattr(slots, "_load", lambda *given: loads.append(name) or load(*given))
    for name in ("blocks", "ends", "blocks", "sparse"):
        run(engine, prompts_of(3), greedy(1), lora_request=adapters[name])
    assert loads == ["ends", "sparse"]


def test_the_prefix_cache_follows_the_weights_and_not_the_name(engine, tiny, tmp_path):
    def attempt(lora):
        (output,) = run(engine, prompts_of(50, seed=9), greedy(logprobs=1), lora_request=lora)
        return output.num_cached_tokens, output

    first = save_adapter(tiny, tmp_path / "a", 1, **KINDS["blocks"])
    copy = LoRARequest("another", 7, shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert [attempt(lora)[0] for lora in (None, first, copy)] == [0, 0, 48]
    saving = {"safe_serialization": False}
    (tmp_path / "a/adapter_model.safetensors").unlink()
    for seed in (2, 3):
        assert save_adapter(tiny, tmp_path / "a", seed, saving, **KINDS["blocks"]) == first
        cached, output = attempt(first)
        assert cached == 0
    assert error_against_peft(tiny, output) < 1e-3


def test_requests_that_cycle_over_many_adapters_share_one_copy_of_each(tiny, adapters, tmp_path):
    source = adapters["sparse"].lora_path
    weights = load_file(f"{source}/adapter_model.safetensors")
    loras = []
    for number in range(1, 21):
        folder = shutil.copytree(source, tmp_path / str(number))
        scaled = {name: x * number / 10 for name, x in weights.items()}
        save_file(scaled, folder / "adapter_model.safetensors")
        loras.append(LoRARequest(str(number), number, folder))

    def count_copies():
        return sum(type(x) is Adapter for x in gc.get_objects())

    def bar_that_counts(**options):  # it is made when all requests are prepared, and none has run
        counts.append(count_copies())
        return tqdm(disable=True, **options)

    with small_llm(tiny, enable_lora=True, max_loras=2) as llm:
        gc.collect()
        counts = [count_copies()]
        requests = prompts_of(*[3] * 120), greedy(1, logprobs=1)
        outputs = llm.generate(*requests, lora_request=loras * 6, use_tqdm=bar_that_counts)
    assert counts[1] - counts[0] == 20
    assert max(error_against_peft(tiny, outputs[n]) for n in (0, 59, 119)) < 1e-3


def test_an_adapters_copy_of_the_embedding_is_compared_with_new_weights(tiny, retrained, adapters):
    with small_llm(tiny, enable_lora=True) as llm:
        run(llm, prompts_of(3), greedy(1), lora_request=adapters["ends"])
        llm.reload_weights(retrained)
        with pytest.raises(ValueError, match="brings its own"):
            run(llm, prompts_of(3), greedy(1), lora_request=adapters["ends"])


def test_adapters_hold_through_preemption_and_speculation(engine, tiny, adapters):
    requests = prompts_of(30, 40, 20, 35), greedy(40, repetition_penalty=0.7)
    loras = [adapters["ends"], None, adapters["blocks"], adapters["patterned"]]
    drafting = {"method": "ngram", "prompt_lookup_min": 1}
    with speculating(tiny, drafting, num_gpu_blocks_override=11, **LORA) as llm:
        outputs = run(llm, *requests, lora_request=loras)
        assert metric(llm, "num_preemptions") and acceptance(llm)[1][0]
    assert tokens_of(outputs) == tokens_of(run(engine, *requests, lora_request=loras))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 21}, "rank 21, and max_lora_rank is 20"),
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["norm"]}, "brings its own .*norm.weight"),
        ({"init_lora_weights": "olora"}, "changes the base model"),
        ({"base": "llama-odd"}, "for another base model"),
        ({"base": "opt", "target_modules": ["fc1"]}, "has no such layer"),
    ],
    ids=range(6),
)
def test_an_adapter_that_does_not_fit_is_refused(engine, checkpoint, tmp_path, config, message):
    config = {"r": 2, "target_modules": ["q_proj"], "base": "qwen3"} | config
    lora = save_adapter(checkpoint(config.pop("base")), tmp_path, **config)
    with pytest.raises(ValueError, match=f"prompt 1: cannot use the adapter.*{message}"):
        run(engine, prompts_of(3, 3), greedy(), lora_request=[None, lora])


def test_bad_files_and_arguments_are_refused(engine, llm, tiny, adapters, tmp_path):
    cut = shutil.copytree(adapters["sparse"].lora_path, tmp_path / "cut")
    (cut / "adapter_model.safetensors").write_bytes(b"\x10" * 30)
    for target, lora, message in [
        (engine, LoRARequest("x", 1, cut), "cut off or damaged"),
        (engine, LoRARequest("x", 1, tiny), "no adapter_config.json"),
        (engine, "a path", "must be a LoRARequest"),
        (engine, [None, None], "2 entries for 1 prompts"),
        (llm, adapters["sparse"], "enable_lora=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(target, prompts_of(3), greedy(), lora_request=lora)
    with pytest.raises(ValueError, match="need enable_lora"):
        small_llm(tiny, max_loras=2)
