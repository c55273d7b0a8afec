"""A ten-minute recording's word error rate, beside transformers' long-form path.

python -m bench.quality.transcription openai/whisper-tiny
python -m bench.quality.transcription openai/whisper-base --voice en_US-ljspeech-medium.onnx

The text is the GNU GPL, which Debian installs. `espeak-ng` reads it, or with `--voice` Piper, from
`pip install piper-tts`. `--recording FILE` keeps the audio, and reuses it.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import soundfile
import soxr
import torch

from stepgraph import LLM, Transcription

RATE = 16000
NEAR_CUT = 2
"""So many words on each side count as being at a cut."""
WHISPER_FALLBACK = {
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "compression_ratio_threshold": 1.35,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
}
"""What transformers' documentation recommends for long recordings."""

_Result = TypeVar("_Result")


def synthesize(text: str, voice: str | None, minutes: float, path: Path) -> None:
    """Writes the recording to `path`, and the sentences that it holds beside it."""
    # Sentences with digits or symbols have no one right spelling.
    sentences = re.split(r"(?<=\.) ", " ".join(text.split()))
    sentences = [x for x in sentences if re.fullmatch(r"[A-Z][a-z][A-Za-z ,;'-]{25,}\.", x)]
    pauses = np.random.default_rng(0).uniform(0.1, 0.6, len(sentences))
    parts: list[np.ndarray] = []
    with tempfile.TemporaryDirectory() as folder:
        if voice:
            from piper import PiperVoice

            speaker = PiperVoice.load(voice)
        for sentence, pause in zip(sentences, pauses, strict=True):
            if voice:
                chunks = list(speaker.synthesize(sentence))
                samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
                rate = chunks[0].sample_rate
            else:
                subprocess.run(["espeak-ng", "-ven-us", "-w", f"{folder}/a", sentence], check=True)
                samples, rate = soundfile.read(f"{folder}/a", dtype="float32")
            parts.append(np.pad(soxr.resample(samples, rate, RATE), (0, int(pause * RATE))))
            if sum(map(len, parts)) >= minutes * 60 * RATE:
                break
    speech = 0.5 * np.concatenate(parts)
    # A room is never as silent as a synthesizer, whose pauses would be too easy to find.
    soundfile.write(path, speech + np.random.default_rng(0).normal(0, 0.002, len(speech)), RATE)
    path.with_suffix(".txt").write_text("\n".join(sentences[: len(parts)]))


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower().replace("'", ""))


def word_errors(reference: list[str], heard: list[str]) -> list[tuple[str, int]]:
    """The fewest edits, each as its kind and its position in `heard`."""
    columns = np.arange(len(heard) + 1)
    heard_array = np.array(heard, dtype=object)
    distances = [columns]
    for word in reference:
        above = distances[-1]
        row = above + 1
        row[1:] = np.minimum(row[1:], above[:-1] + (heard_array != word))
        distances.append(np.minimum.accumulate(row - columns) + columns)

    errors = []
    i, j = len(reference), len(heard)
    while i or j:
        is_changed = i and j and reference[i - 1] != heard[j - 1]
        if i and j and distances[i][j] == distances[i - 1][j - 1] + is_changed:
            i, j = i - 1, j - 1
            errors += [("changed", j)] if is_changed else []
        elif i and distances[i][j] == distances[i - 1][j] + 1:
            i -= 1
            errors.append(("lost", j))
        else:
            j -= 1
            errors.append(("added", j))
    return errors[::-1]


def cut_positions(result: Transcription) -> list[int]:
    """The number of words before each clip but the first."""
    clips = itertools.groupby(result.segments, lambda segment: segment.clip_start)
    counts = [sum(len(words_of(segment.text)) for segment in clip) for _, clip in clips]
    return list(itertools.accumulate(counts))[:-1]


def report(name: str, reference: list[str], text: str, seconds: float) -> list[tuple[str, int]]:
    errors = word_errors(reference, words_of(text))
    kinds = [kind for kind, _ in errors]
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in ("changed", "lost", "added"))
    print(f"{name}: WER {len(errors) / len(reference):.2%} ({counts}), {seconds:.2f} s", flush=True)
    return errors


def timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def with_stepgraph(llm: LLM, samples: np.ndarray, reference: list[str]) -> None:
    llm.transcribe(samples[: 31 * RATE], use_tqdm=False)  # to warm up
    llm.reset_prefix_cache()
    (result,), seconds = timed(lambda: llm.transcribe(samples, use_tqdm=False))
    errors = report("stepgraph", reference, result.text, seconds)
    heard = words_of(result.text)
    cuts = cut_positions(result)
    changed = {position for kind, position in errors if kind == "changed"}
    num_faults = 0
    for (kind, position), cut in itertools.product(errors, cuts):
        if kind != "changed" and cut - NEAR_CUT <= position < cut + NEAR_CUT:
            # "an image" heard as "an in age" adds a word, but no cut is at fault.
            is_misheard = bool(changed & {position - 1, position, position + (kind == "added")})
            num_faults += not is_misheard
            label = "misheard" if is_misheard else kind
            print(f"  {label}:", *heard[max(cut - 6, 0) : cut], "|", *heard[cut : cut + 6])
    print(f"  {num_faults} words lost or added within {NEAR_CUT} words of its {len(cuts)} cuts")


def with_transformers(name: str, samples: np.ndarray, reference: list[str]) -> None:
    from transformers import AutoProcessor, WhisperForConditionalGeneration

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype).to(device)
    processor = AutoProcessor.from_pretrained(name)

    def transcribe(samples: np.ndarray, **options: Any) -> str:
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
        torch.manual_seed(0)
        tokens = model.generate(**inputs.to(device, dtype), return_timestamps=True, **options)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    transcribe(samples[: 31 * RATE])  # to warm up
    report("transformers, greedy", reference, *timed(lambda: transcribe(samples)))
    fallback = timed(lambda: transcribe(samples, **WHISPER_FALLBACK))
    report("transformers, with fallback", reference, *fallback)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--voice", help="a voice for piper; else espeak-ng speaks")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--recording", type=Path)
    parser.add_argument("--only", choices=["stepgraph", "transformers"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = args.recording or Path(folder, "recording.flac")
        if not path.exists():
            synthesize(args.text.read_text(), args.voice, args.minutes, path)
        samples, _ = soundfile.read(path, dtype="float32")
        reference = words_of(path.with_suffix(".txt").read_text())
    print(f"{len(samples) / RATE:.0f} s, {len(reference)} words")
    if args.only != "transformers":
        is_cpu = not torch.cuda.is_available()
        with LLM(args.model, enforce_eager=is_cpu, max_num_seqs=32) as llm:
            with_stepgraph(llm, samples, reference)
    if args.only != "stepgraph":
        with_transformers(args.model, samples, reference)


if __name__ == "__main__":
    main()
