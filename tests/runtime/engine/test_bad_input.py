import math

import numpy as np
import pytest

from stepgraph import LLM, SamplingParams
from tests.checkpoints import VOCAB_SIZE, save_checkpoint
from tests.engines import complete, greedy, metric, prompts_of, run, small_llm


def assert_refused_before_any_work(llm, prompt, params, message):
    before = metric(llm, "prompt_tokens")
    with pytest.raises(ValueError, match=f"prompt 1: .*{message}"):
        run(llm, ["fine", prompt], [greedy(), params])
    assert metric(llm, "prompt_tokens") == before
    assert len(complete(llm, "fine", greedy(2)).token_ids) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", 2**63),
        ("temperature", math.nan),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_k", 1.5),
        ("min_p", 2),
        ("n", 0),
        ("max_tokens", 0),
        ("min_tokens", 99),
        ("repetition_penalty", 0),
        ("frequency_penalty", math.inf),
        ("stop", [""]),
        ("stop_token_ids", [-1]),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("logit_bias", {-1: 1.0}),
        ("logit_bias", {VOCAB_SIZE: 1.0}),
        ("logit_bias", {3: math.nan}),
        ("allowed_token_ids", []),
        ("allowed_token_ids", range(10**10)),
        ("allowed_token_ids", range(10**30)),
        ("allowed_token_ids", np.array(3)),
        ("stop_token_ids", range(10**10)),
        ("logprob_token_ids", range(10**10)),
        ("stop", range(10**10)),
        ("bad_words", range(10**10)),
        ("logprob_token_ids", [VOCAB_SIZE]),
        ("logprobs", -2),
        ("temprature", 1),
    ],
)
def test_a_field_changed_after_construction_is_named(llm, name, value):
    params = SamplingParams()
    setattr(params, name, value)
    assert_refused_before_any_work(llm, "text", params, name)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": [3, -1]}, "prompt_token_ids.*-1"),
        ({"prompt_token_ids": [VOCAB_SIZE]}, f"prompt_token_ids.*{VOCAB_SIZE}"),
        ({"prompt_token_ids": [1.5]}, "prompt_token_ids.*1.5"),
        ({"prompt_token_ids": range(10**30)}, "prompt_token_ids has more than"),
        ({"prompt_token_ids": np.broadcast_to(3, 10**10)}, "max_model_len=256"),
        ({"prompt_token_ids": np.broadcast_to(3, (1, 10**10))}, "a list of integers"),
        ({"prompt_tokens_ids": [1]}, "nearest known one is 'prompt_token_ids'"),
        (None, "a prompt must be"),
        ("\ud800", "lone surrogate"),
        ("word " * 300, "max_model_len=256"),
        ("x" * 10**7, "far more than"),
    ],
    ids=lambda x: ascii(x)[:30],
)
def test_a_bad_prompt_is_named(llm, prompt, message):
    assert_refused_before_any_work(llm, prompt, greedy(), message)


def test_lists_must_be_as_long_as_the_prompts(llm):
    with pytest.raises(ValueError, match="sampling_params has 1 entries for 2 prompts"):
        llm.generate(["a", "b"], [greedy()])
    assert llm.generate([]) == []


@pytest.mark.parametrize("huge", [range(10**10), range(10**30)])
def test_a_list_that_outgrows_memory_is_refused_by_name(llm, tiny, huge):
    calls = {
        "prompts": lambda: llm.generate(huge),
        "messages": lambda: llm.chat(huge),
        "priority": lambda: llm.generate("a", priority=huge),
        "lora_request": lambda: llm.generate("a", lora_request=huge),
        "choice": lambda: llm.generate("a", greedy(structured_outputs={"choice": huge})),
        "logits_processors": lambda: LLM(tiny, logits_processors=huge),
        "compile_sizes": lambda: LLM(tiny, compilation_config={"compile_sizes": huge}),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name}.* has .* entries"):
            call()


@pytest.mark.parametrize(
    "library", ["numpy", "torch", pytest.param("pyarrow", marks=pytest.mark.slow)]
)
def test_token_ids_may_be_an_array(llm, library):
    module = pytest.importorskip(library)
    ids = module.tensor([5, 6, 7]) if library == "torch" else module.array([5, 6, 7])
    assert run(llm, {"prompt_token_ids": ids}, greedy(1))[0].prompt_token_ids == [5, 6, 7]


def test_an_id_that_the_tokenizer_lacks_is_accepted(llm):
    assert len(llm.get_tokenizer()) < VOCAB_SIZE - 1
    prompt = {"prompt_token_ids": np.array([VOCAB_SIZE - 1])}
    assert len(complete(llm, prompt, greedy(3, logprobs=-1)).logprobs[0]) == VOCAB_SIZE


@pytest.mark.parametrize(
    ("head_size", "dtype", "most"),
    [(512, "float32", 7), (384, "float32", 7), (512, "bfloat16", 15)],
)
def test_wide_heads_limit_the_drafts(tmp_path, head_size, dtype, most):
    fields = {"head_dim": head_size, "num_key_value_heads": 2, "intermediate_size": 96}
    folder = save_checkpoint(("llama", fields), tmp_path)
    drafts = {"method": "ngram", "num_speculative_tokens": most + 1}
    with pytest.raises(ValueError, match=f"num_speculative_tokens can be at most {most}$"):
        small_llm(folder, dtype=dtype, speculative_config=drafts)


def test_arguments(tiny):
    with pytest.raises(TypeError, match=r"'max_model_length'.*'max_model_len'"):
        LLM(tiny, max_model_length=8)
    for arguments, message in [
        ({"runner": "draft"}, "runner must be one of"),
        ({"max_model_len": 999}, "more than the model's 256 positions"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
        ({"kv_cache_memory_bytes": 1}, "at least a block"),
        ({"kv_cache_memory_bytes": 2**45}, "the KV cache would take 32768.00 GiB"),
    ]:
        with pytest.raises(ValueError, match=message):
            small_llm(tiny, **arguments)
    llm = small_llm(tiny, seed=None, quantization=None, tensor_parallel_size=1)
    assert llm.llm_engine.model_config.max_model_len == 256
    with pytest.raises(ValueError, match="max_logprobs is 20"):
        llm.generate(prompts_of(2), greedy(logprobs=21))
