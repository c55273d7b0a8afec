"""Clips of 2 to 35 s to 64 tokens each, at Cohere ASR's shape, beside transformers' `generate`.

python -m bench.comparisons.cohere_asr

Both times include the spectrograms. transformers' need librosa, and run on the CPU.
"""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import torch
from transformers import CohereAsrConfig, CohereAsrForConditionalGeneration
from transformers.models.cohere_asr.feature_extraction_cohere_asr import CohereAsrFeatureExtractor

from bench.harness.workloads import median_seconds
from stepgraph import LLM, SamplingParams

SAMPLING_RATE = 16000
NEW_TOKENS = 64
PROMPT = [13764, 7, 4, 16, 62, 62, 5, 9, 11, 13]
"""For English with punctuation."""
BATCH_SIZES = (32, 128)


def published(encoder_layers: int) -> CohereAsrConfig:
    return CohereAsrConfig(
        architectures=["CohereAsrForConditionalGeneration"],
        decoder_start_token_id=PROMPT[0],
        encoder_config={"num_hidden_layers": encoder_layers},
    )


def random_clips(count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(2 * SAMPLING_RATE, 35 * SAMPLING_RATE, count)
    return [rng.normal(0, 0.1, length).astype("f4") for length in lengths]


@contextlib.contextmanager
def with_stepgraph(config: CohereAsrConfig) -> Iterator[Callable[[list[np.ndarray]], None]]:
    """Without prefix caching, which would spare it the encoder on every run but the first."""
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}

    def transcribe(clips: list[np.ndarray]) -> None:
        prompts = [{"prompt_token_ids": PROMPT, "multi_modal_data": {"audio": x}} for x in clips]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert {len(x.outputs[0].token_ids) for x in outputs} == {NEW_TOKENS}

    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with LLM(folder, **options) as llm:
            yield transcribe


def with_transformers(config: CohereAsrConfig) -> Callable[[list[np.ndarray], int], None]:
    """Its clips are sorted by length, so that a batch has little padding."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = CohereAsrForConditionalGeneration(config).to(dtype).eval()
    extractor = CohereAsrFeatureExtractor()
    options = {"sampling_rate": SAMPLING_RATE, "return_tensors": "pt"}

    def transcribe(clips: list[np.ndarray], batch_size: int) -> None:
        clips = sorted(clips, key=len)
        for first in range(0, len(clips), batch_size):
            batch = clips[first : first + batch_size]
            inputs = extractor(batch, **options)
            generated = model.generate(
                inputs.input_features.to(device, dtype),
                attention_mask=inputs.attention_mask.to(device),
                decoder_input_ids=torch.tensor([PROMPT] * len(batch), device=device),
                min_new_tokens=NEW_TOKENS,
                max_new_tokens=NEW_TOKENS,
            )
            assert generated.cpu().shape[1] == len(PROMPT) + NEW_TOKENS

    return transcribe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=128)
    parser.add_argument("--layers", type=int, default=48, help="fewer, to try it on a CPU")
    args = parser.parse_args()
    clips = random_clips(args.clips)
    with with_stepgraph(published(args.layers)) as transcribe:
        ours = median_seconds(functools.partial(transcribe, clips))
    print(f"stepgraph: {ours:.3f} s", flush=True)
    generate = with_transformers(published(args.layers))
    for batch_size in BATCH_SIZES:
        theirs = median_seconds(functools.partial(generate, clips, batch_size))
        print(f"transformers, batches of {batch_size}: {theirs:.3f} s, {theirs / ours:.2f} times")


if __name__ == "__main__":
    main()
