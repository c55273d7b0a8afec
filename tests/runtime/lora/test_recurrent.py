"""LoRA on models with recurrent layers, against PEFT."""

import pytest

from tests.engines import greedy, prompts_of, run, small_llm
from tests.marks import slow
from tests.runtime.lora.adapters import BLOCKS, error_against_peft, save_adapter

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_SEPARATE = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
_SHARED_MLP = ["shared_mlp.input_linear", "shared_mlp.output_linear"]
TARGETS = {
    "qwen3.5": "all-linear",
    "qwen3.5-moe": [*_SEPARATE, *_ATTENTION, "shared_expert.up_proj", "shared_expert_gate"],
    "qwen3-next": ["in_proj_qkvz", "in_proj_ba", "out_proj", *_ATTENTION],
    "mamba": ["in_proj", "x_proj", "embeddings"],
    "mamba2": ["in_proj", "lm_head"],
    "granite-h": ["in_proj", "out_proj", *_ATTENTION, *_SHARED_MLP],
    "granite-h-dense": "all-linear",
    "nemotron-h": ["in_proj", *BLOCKS],
    "lfm2": "all-linear",
}


@pytest.mark.parametrize(
    ("name", "mode"),
    [("qwen3.5", 0), *(slow(name, 0) for name in TARGETS if name != "qwen3.5"), slow("qwen3.5", 3)],
)
def test_adapters_match_peft_and_share_no_snapshot(checkpoint, tmp_path, name, mode):
    folder = checkpoint(name)
    first, second = (
        save_adapter(folder, tmp_path / str(seed), seed, target_modules=TARGETS[name])
        for seed in range(2)
    )
    (prompt,) = prompts_of(85)
    params = greedy(4, logprobs=2)
    with small_llm(folder, enable_lora=True, max_loras=2, compilation_config=mode) as llm:
        outputs = [run(llm, prompt, params, lora_request=x)[0] for x in (None, first, second)]
        outputs += run(llm, [prompt] * 3, params, lora_request=[second, None, first])
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 64, 64, 64]
    assert max(error_against_peft(folder, output) for output in outputs) < 2e-3
    assert len({output.outputs[0].logprobs.logprobs[0, 0] for output in outputs[:3]}) == 3


@pytest.mark.parametrize(("name", "target"), [("mamba", "dt_proj"), ("granite-h-dense", "conv1d")])
def test_layers_that_take_no_adapter_are_refused(checkpoint, tmp_path, name, target):
    folder = checkpoint(name)
    adapter = save_adapter(folder, tmp_path, r=160, target_modules=[target])
    message = rf"it adapts \S+\.{target}, .* convolutions, kv_b_proj, o_a_proj and dt_proj do not"
    with small_llm(folder, enable_lora=True) as llm, pytest.raises(ValueError, match=message):
        run(llm, prompts_of(5), greedy(1), lora_request=adapter)
