"""Clips of 30 s to 100 tokens each, at Whisper large-v3's shape, beside transformers' `generate`.

python -m bench.comparisons.speech
"""

import argparse
import tempfile

import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from bench.harness.workloads import median_seconds
from stepgraph import LLM, SamplingParams

SAMPLING_RATE = 16000
NEW_TOKENS = 100
PROMPT = [50258, 50259, 50360, 50364]
"""Start, English, transcribe, no timestamps."""


def large_v3(layers: int) -> WhisperConfig:
    return WhisperConfig(
        vocab_size=51866,
        num_mel_bins=128,
        d_model=1280,
        decoder_start_token_id=PROMPT[0],
        bos_token_id=50257,
        eos_token_id=50257,
        pad_token_id=50256,
        begin_suppress_tokens=None,
        architectures=["WhisperForConditionalGeneration"],
        encoder_layers=layers,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        decoder_layers=layers,
        decoder_attention_heads=20,
        decoder_ffn_dim=5120,
    )


def with_stepgraph(config: WhisperConfig, clips: list[np.ndarray]) -> float:
    """Without prefix caching, which would spare it the encoder on every run but the first."""
    prompts = [{"prompt_token_ids": PROMPT, "multi_modal_data": {"audio": x}} for x in clips]
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with LLM(folder, **options) as llm:

            def transcribe() -> None:
                outputs = llm.generate(prompts, params, use_tqdm=False)
                assert {len(x.outputs[0].token_ids) for x in outputs} == {NEW_TOKENS}

            return median_seconds(transcribe)


def with_transformers(config: WhisperConfig, clips: list[np.ndarray]) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = WhisperForConditionalGeneration(config).to(dtype).eval()
    extractor = WhisperFeatureExtractor(config.num_mel_bins)
    prompts = torch.tensor([PROMPT] * len(clips), device=device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def transcribe() -> None:
        inputs = extractor(clips, sampling_rate=SAMPLING_RATE, return_tensors="pt", device=device)
        features = inputs.input_features.to(device, dtype)
        once = {"decoder_input_ids": prompts, "force_unique_generate_call": True}
        assert model.generate(features, **once, **lengths).cpu().shape[1] >= NEW_TOKENS

    return median_seconds(transcribe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=32)
    parser.add_argument("--layers", type=int, default=32, help="fewer, to try it on a CPU")
    args = parser.parse_args()
    shape = (args.clips, 30 * SAMPLING_RATE)
    clips = list(np.random.default_rng(0).normal(0, 0.1, shape).astype("f4"))
    ours = with_stepgraph(large_v3(args.layers), clips)
    print(f"stepgraph: {ours:.3f} s", flush=True)
    theirs = with_transformers(large_v3(args.layers), clips)
    print(f"transformers: {theirs:.3f} s, {theirs / ours:.2f} times")


if __name__ == "__main__":
    main()
