"""The floor's bytes, against the tensors in the checkpoint's file and against the config."""

import pytest
import torch
from safetensors.torch import load_file

from stepgraph.benchmarks import floor
from stepgraph.benchmarks.floor import decode_step_bytes, memory_bandwidth
from tests.checkpoints import QUANTIZED_CHECKPOINTS
from tests.engines import DEVICE, small_llm
from tests.marks import slow
from tests.runtime.multimodal.checkpoints import save_vision, save_whisper

ROW_BYTES = 64 * 4  # of an embedding table


def stored_bytes(folder, *, only="", without=()):
    tensors = load_file(folder / "model.safetensors")
    kept = [name for name in tensors if only in name and not any(x in name for x in without)]
    return sum(tensors[name].nbytes for name in kept)


def step_bytes(folder, *sizes, **arguments):
    with small_llm(folder, skip_tokenizer_init=True, enforce_eager=True, **arguments) as llm:
        return decode_step_bytes(llm, *sizes)


def test_a_tied_embedding_is_read_once_and_whole(llm, tiny):
    token_bytes = 3 * 2 * 2 * 32 * 4  # layers, keys and values, KV heads, head_dim, float32
    assert decode_step_bytes(llm, 5, 40) == (stored_bytes(tiny), 5 * 40 * token_bytes, 0)
    assert decode_step_bytes(llm, 5, 40, prefix_len=30).kv_cache == (30 + 5 * 10) * token_bytes


def test_an_untied_embedding_and_sliding_windows(checkpoint):
    folder = checkpoint("qwen2-window")  # two of its three layers see 12 tokens
    token_bytes = 2 * 2 * 16 * 4
    with small_llm(folder, enforce_eager=True) as llm:
        weights, kv_cache, _ = decode_step_bytes(llm, 2, 50)
        shared = decode_step_bytes(llm, 2, 50, prefix_len=45).kv_cache
    assert weights == stored_bytes(folder, without=["embed_tokens"]) + ROW_BYTES
    assert kv_cache == 2 * (50 + 12 + 12) * token_bytes
    assert shared == (45 + 7 + 7 + 3 * 2 * 5) * token_bytes


def test_experts_and_mla(checkpoint):
    folder = checkpoint("deepseek-v3")  # a token goes to 3 of 12 experts
    weights, kv_cache, _ = step_bytes(folder, 2, 50)
    dense = stored_bytes(folder, without=["embed_tokens", ".experts."]) + ROW_BYTES
    assert weights == dense + stored_bytes(folder, only=".experts.") * 3 // 12
    assert kv_cache == 2 * 50 * 3 * (32 + 8) * 4  # a latent and a RoPE key in each layer


@pytest.mark.parametrize(
    ("name", "checkpoint_size", "conv_size", "token_size"),
    [
        ("granite-h-dense", 2 * 8 * 16 * 16, 2 * 3 * (128 + 2 * 16), 2 * 2 * 16),
        ("mamba", 3 * 128 * 8, 3 * 3 * 128, 0),
        slow("qwen3.5", 2 * 4 * 24 * 16, 2 * 3 * (2 * 32 + 96), 2 * 2 * 2 * 32),
        slow("lfm2", 0, 2 * 2 * 64, 2 * 2 * 16),
    ],
)
def test_recurrent_state_is_read_once_for_each_sequence(
    checkpoint, name, checkpoint_size, conv_size, token_size
):
    """The sizes are a sequence's elements, over all layers. A_log, dt_bias and D are weights."""
    folder = checkpoint(name)
    weights, kv_cache, state = step_bytes(folder, 5, 40, 30)
    if stored_bytes(folder, only="lm_head"):
        assert weights == stored_bytes(folder, without=["embed"]) + ROW_BYTES
    else:
        assert weights == stored_bytes(folder)
    assert kv_cache == (30 + 5 * 10) * token_size * 4
    assert state == 5 * (checkpoint_size + conv_size) * 4


@pytest.mark.parametrize("name", ["ct-fp8-channel", slow("ct-int4")])
def test_quantized_weights_count_as_they_are_held(name):
    folder = QUANTIZED_CHECKPOINTS / name
    weights, *_ = step_bytes(folder, 1, 8, dtype="bfloat16", max_model_len=32)
    read_in_part = ["embed_tokens"] if stored_bytes(folder, only="lm_head") else []
    # Loading may widen the scales, and add zero points.
    assert weights == pytest.approx(stored_bytes(folder, without=read_in_part), rel=0.05)


@pytest.mark.slow
def test_an_fp8_cache_takes_a_byte_an_element(tiny):
    assert step_bytes(tiny, 1, 10, kv_cache_dtype="fp8").kv_cache == 10 * 3 * 2 * 2 * 32


@pytest.mark.slow
def test_encoders_are_not_read(tmp_path):
    whisper = save_whisper(tmp_path / "whisper")
    prompt_only = ["model.encoder.", "encoder_attn.k_proj", "encoder_attn.v_proj", "embed_pos"]
    with small_llm(whisper, max_model_len=32) as llm:
        weights, *_ = decode_step_bytes(llm, 1, 8)
    assert weights == pytest.approx(stored_bytes(whisper, without=prompt_only), rel=0.01)

    llava = save_vision("llava", tmp_path / "llava")
    with small_llm(llava) as llm:
        weights, *_ = decode_step_bytes(llm, 1, 8)
    decoder = stored_bytes(llava, without=["vision_tower", "projector", "embed_tokens"])
    assert weights == decoder + ROW_BYTES


def test_bad_arguments_are_refused(llm):
    with pytest.raises(ValueError, match="batch_size"):
        decode_step_bytes(llm, 0, 8)
    with pytest.raises(ValueError, match="prefix_len"):
        decode_step_bytes(llm, 1, 8, prefix_len=9)
    with pytest.raises(ValueError, match="'meta'"):
        memory_bandwidth(torch.device("meta"))


def test_bandwidth_is_the_probes_bytes_over_its_best_time(monkeypatch):
    times = iter([4.0, 3.0, 5.0, 2.0, 6.0, 7.0])
    monkeypatch.setattr(floor, "_CPU_PROBE_BYTES", 2**22)
    monkeypatch.setattr(floor, "_probe_seconds", lambda probe, device: next(times))
    assert memory_bandwidth(torch.device("cpu")) == 2**22 / 2.0


@pytest.mark.slow
def test_bandwidth_is_measured_on_this_device():
    assert 0 < memory_bandwidth(torch.device(DEVICE)) < float("inf")
