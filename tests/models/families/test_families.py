"""Every family against transformers."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from stepgraph import LLM
from stepgraph.models import ModelConfig, registry
from stepgraph.models.loading.checkpoint import Checkpoint
from tests.checkpoints import (
    BRIDGED,
    SLOW_VARIANTS,
    TEXT,
    VARIANTS,
    logprob_errors,
    reference_model,
)
from tests.engines import greedy, prompts_of, run, sampled, small_llm
from tests.marks import slow

WITH_LOGPROBS = greedy(10, logprobs=3, prompt_logprobs=2)


def errors_of(folder, **arguments):
    with small_llm(folder, **arguments) as llm:
        outputs = run(llm, prompts_of(1, 7, 150, 33), WITH_LOGPROBS)
    return torch.cat([logprob_errors(folder, output) for output in outputs])


@pytest.mark.parametrize("name", [slow(x) if x in SLOW_VARIANTS else x for x in VARIANTS | BRIDGED])
def test_logprobs_match_transformers(checkpoint, name):
    assert errors_of(checkpoint(name)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["qwen3", "opt", "gpt2", "qwen2-moe", "gemma3", "phi3"]
    + [pytest.param(name, marks=pytest.mark.gpu) for name in BRIDGED if name != "phi3"],
)
def test_compiled_logprobs_match_transformers(checkpoint, name):
    assert errors_of(checkpoint(name), compilation_config=None).max() < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.08)])
@pytest.mark.parametrize("name", ["llama-odd", "opt", "phi3"])
def test_half_precision(checkpoint, name, dtype, tolerance):
    assert 0 < errors_of(checkpoint(name), dtype=dtype).mean() < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [("opt", "float16"), ("llama-odd", "bfloat16")])
def test_fused_kernels_lose_no_accuracy_in_half_precision(checkpoint, name, dtype):
    plain, fused = (errors_of(checkpoint(name), dtype=dtype, compilation_config=x) for x in (0, 3))
    assert fused.mean() < 1.2 * plain.mean()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["granitemoe", "deepseek-v3"])
def test_fused_experts_in_bfloat16(checkpoint, name):
    """The median, because a rounding may send a token to another expert."""
    assert errors_of(checkpoint(name), dtype="bfloat16", compilation_config=3).median() < 0.05


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "qwen3-moe"])
def test_router_logits_have_the_type_that_transformers_gives_them(checkpoint, name):
    theirs = AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.bfloat16)
    their_router = theirs.model.layers[-1].mlp.gate
    x = torch.randn(9, theirs.config.hidden_size, generator=torch.Generator().manual_seed(0))
    routed = their_router(x.bfloat16())
    if not isinstance(routed, tuple):
        pytest.skip("this version of transformers routes outside the router's module")

    stated = ModelConfig(Checkpoint(str(checkpoint(name))).config())
    model_class = registry.native_model_class(stated)
    config = ModelConfig(model_class.read_config(stated).fields, max_model_len=8)
    router = registry.build_model(model_class, config).layers[-1].mlp.gate
    router.weight = their_router.weight
    with torch.no_grad():
        ours = router.logits(x.bfloat16(), SimpleNamespace(platform="torch"))
    torch.testing.assert_close(ours, routed[0])


def test_gemma_refuses_the_type_that_it_overflows_in(checkpoint):
    with pytest.raises(ValueError, match="Gemma3 overflows in float16"):
        small_llm(checkpoint("gemma3"), dtype="float16")


@pytest.mark.slow
def test_the_triton_kernels_run_a_whole_engine(tiny):
    with small_llm(tiny, platform="triton") as llm:
        outputs = run(llm, prompts_of(3, 70), sampled(3, top_k=9, logprobs=2, prompt_logprobs=1))
    assert max(logprob_errors(tiny, output).max() for output in outputs) < 1e-3


@pytest.mark.network
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_weights_match_transformers(name):
    small = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 48}
    with LLM(name, dtype="float32", enforce_eager=True, **small) as llm:
        outputs = run(llm, ["The capital of France is", TEXT], WITH_LOGPROBS)
        tokenizer = llm.get_tokenizer()
    for output in outputs:
        assert logprob_errors(name, output).max() < 2e-3
    prompt = tokenizer(outputs[0].prompt, return_tensors="pt")
    expected = reference_model(name, "cpu", torch.float32).generate(
        **prompt, max_new_tokens=10, do_sample=False
    )
    whole = tokenizer.decode(expected[0], skip_special_tokens=True)
    assert whole.startswith(outputs[0].prompt + outputs[0].outputs[0].text[:20])


@pytest.mark.slow
@pytest.mark.network
def test_real_moe_weights_match_transformers():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    with LLM(name, dtype="float32", max_model_len=256, max_num_batched_tokens=48) as llm:
        outputs = run(llm, ["The capital of France is", TEXT], WITH_LOGPROBS)
    assert "Paris" in outputs[0].outputs[0].text
    assert max(logprob_errors(name, output).max() for output in outputs) < 2e-3
