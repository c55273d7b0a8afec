"""`RequestChecker` and an engine with the same settings take and refuse the same requests."""

import contextlib
import json
import shutil

import numpy as np
import pytest
import torch

from stepgraph import LLM, LoRARequest, SamplingParams, compilation_counter
from stepgraph.config import EngineConfig
from stepgraph.runtime.assembly.request_checker import RequestChecker
from tests.checkpoints import QUANTIZED_CHECKPOINTS, VOCAB_SIZE
from tests.engines import prompts_of
from tests.runtime.multimodal.checkpoints import picture, save_vision, save_whisper

ONE = SamplingParams(max_tokens=1)
SHARED_EXPERTS = {"data_parallel_size": 2, "enable_expert_parallel": True}


def one(**fields):
    return SamplingParams(max_tokens=1, **fields)


def checker_of(folder, **arguments):
    config = EngineConfig.from_arguments({"model": folder} | arguments)
    return contextlib.closing(RequestChecker(config))


def without_weights(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))


@contextlib.contextmanager
def both(folder, tmp_path, **arguments):
    bare = without_weights(folder, tmp_path / "bare")
    with (
        LLM(folder, enforce_eager=True, max_num_seqs=2, **arguments) as llm,
        checker_of(bare, **arguments) as checker,
    ):
        yield llm, checker


def assert_agree(llm, checker, expected, prompt, params=ONE, lora=None):
    """`expected` is a part of the refusal, or None if the request runs."""
    ((_, output),) = llm.generate_unordered([(prompt, params)], lora_request=lora)
    if expected is None:
        assert checker.check(prompt, params, lora) == len(output.prompt_token_ids)
        return
    with pytest.raises(ValueError, match=expected) as refusal:
        checker.check(prompt, params, lora)
    assert str(refusal.value) == str(output)


def test_text_and_sampling_params(tiny, tmp_path):
    fits, too_long_for_cache, too_long = prompts_of(64, 65, 128)
    cases = [
        (None, "The tide", None),
        (None, fits, ONE),
        (None, "The tide", one(structured_outputs={"json": {"type": "object"}}, logprobs=20)),
        ("the whole KV cache holds 64", too_long_for_cache, ONE),
        ("no room for output", too_long, ONE),
        ("is empty", "", ONE),
        ("an id in prompt_token_ids", {"prompt_token_ids": [VOCAB_SIZE]}, ONE),
        ("an id in logit_bias", "a", one(logit_bias={VOCAB_SIZE: 1})),
        ("logprobs asks for 21", "a", one(logprobs=21)),
        ("prompt_logprobs asks for 21", "a", one(prompt_logprobs=21)),
        ("regex", "a", one(structured_outputs={"regex": "("})),
        ("nonsense", "a", one(structured_outputs={"json": {"type": "nonsense"}})),
        ("bad_words", "a", one(bad_words=[f"word{n}" for n in range(9000)])),
        ("takes only text", {"prompt": "a", "multi_modal_data": {"image": b""}}, ONE),
        (None, {"prompt_embeds": torch.ones(3, 64)}, ONE),
        ("rows of 5", {"prompt_embeds": torch.ones(3, 5)}, ONE),
    ]
    settings = {"max_model_len": 128, "num_gpu_blocks_override": 4, "enable_prompt_embeds": True}
    with both(tiny, tmp_path, **settings) as (llm, checker):
        for case in cases:
            assert_agree(llm, checker, *case)
        assert_agree(llm, checker, "needs LLM.enable_lora", "a", ONE, LoRARequest("a", 1, "a"))
        chat = [{"role": "user", "content": "The tide"}]
        assert checker.chat_renderer.render_one(chat, {}) == llm.chat_renderer.render_one(chat, {})


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters(tiny, tmp_path, adapters):
    with both(tiny, tmp_path, enable_lora=True) as pair:
        assert_agree(*pair, None, "a", ONE, adapters["blocks"])
        assert_agree(*pair, None, "a", ONE, adapters["ends"])  # it has a copy of the embedding
        assert_agree(*pair, "max_lora_rank is 16", "a", ONE, adapters["patterned"])
        assert_agree(*pair, "no adapter_config", "a", ONE, LoRARequest("none", 9, tiny))


def test_images(tmp_path):
    def showing(*images):
        return {"prompt": "The <image> tide", "multi_modal_data": {"image": list(images)}}

    with both(save_vision("idefics3", tmp_path / "model"), tmp_path) as pair:
        assert_agree(*pair, None, showing(picture(200, 60, 1)))
        assert_agree(*pair, "one for each image", showing())
        assert_agree(*pair, "cannot use", showing(b"no image"))


def test_audio(tmp_path):
    def hearing(num_samples):
        return {"prompt": "", "multi_modal_data": {"audio": np.zeros(num_samples, np.float32)}}

    with both(save_whisper(tmp_path / "model"), tmp_path) as pair:
        assert_agree(*pair, None, hearing(1600))
        assert_agree(*pair, "transcribe takes any length", hearing(16000 * 31))
        assert_agree(*pair, "needs one clip", "The tide")


@pytest.mark.parametrize(
    "arguments",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "devices": [0, 1, 2, 3]},
        {"data_parallel_size": 2, "distributed_executor_backend": "external_launcher"},
        {"all2all_backend": "allgather_reducescatter"} | SHARED_EXPERTS,
        {"dbo_decode_token_threshold": 8, "enable_dbo": True} | SHARED_EXPERTS,
        {"dbo_prefill_token_threshold": 8, "enable_dbo": True} | SHARED_EXPERTS,
        {"quantization": "fp8", "kv_cache_dtype": "fp8", "platform": "triton", "dtype": "bfloat16"},
        {"speculative_config": {"method": "draft_model", "model": "/no/such/drafter"}},
        {"batch_invariant": True, "compilation_config": 3, "enable_sleep_mode": True},
        {"model_impl": "transformers", "enable_lora": True, "num_gpu_blocks_override": 9},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_it_takes_settings_for_any_machine_and_compiles_nothing(tiny, tmp_path, arguments):
    bare = without_weights(tiny, tmp_path / "bare")
    with compilation_counter.expect(num_models_seen=0), checker_of(bare, **arguments) as checker:
        assert checker.check(*prompts_of(7), ONE) == 7


def test_a_quantized_checkpoint(tmp_path):
    bare = without_weights(QUANTIZED_CHECKPOINTS / "awq-moe", tmp_path / "bare")
    with checker_of(bare, skip_tokenizer_init=True) as checker:
        assert checker.check({"prompt_token_ids": [2, 3]}, ONE) == 2


def test_a_model_larger_than_memory_with_its_sampling_defaults(tiny, tmp_path):
    bare = without_weights(tiny, tmp_path / "bare")
    (bare / "generation_config.json").write_text(json.dumps({"top_k": 5, "max_new_tokens": 9}))
    huge = {"hidden_size": 2**17, "intermediate_size": 2**22}  # 20 TB of weights
    with checker_of(bare, hf_overrides=huge, enable_lora=True) as checker:
        assert checker.default_sampling == {"top_k": 5, "max_tokens": 9}
        assert checker.check(*prompts_of(7), None) == 7
