"""A small random Whisper with timestamps and languages, and audio for it."""

import copy
import io
import json

import numpy as np
import torch

from tests.checkpoints import EOS, tokenizer
from tests.runtime.multimodal.checkpoints import SAMPLE_RATE, START, reference, save_whisper

LANGUAGES = {"<|en|>": 406, "<|de|>": 407, "<|ja|>": 408}
END, TRANSLATE, TRANSCRIBE, NO_SPEECH, NO_TIMESTAMPS, FIRST_TIMESTAMP = 405, 409, 410, 414, 415, 416
"""The timestamps cover its window of two seconds."""
ENGLISH_ONLY = {
    "decoder_start_token_id": START,
    "eos_token_id": END,
    "pad_token_id": END,
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "max_initial_timestamp_index": 10,
    "suppress_tokens": [0, EOS, START, *range(400, END), *range(END + 1, NO_TIMESTAMPS)],
    "begin_suppress_tokens": [END],
}
MULTILINGUAL = ENGLISH_ONLY | {
    "is_multilingual": True,
    "lang_to_id": LANGUAGES,
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
}


def save_transcriber(folder, generation=MULTILINGUAL):
    save_whisper(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    with_marker = copy.deepcopy(tokenizer())
    with_marker.add_tokens(["<|startofprev|>"], special_tokens=True)
    with_marker.save_pretrained(folder)
    return folder


def transformers_tokens(folder, clip, max_new_tokens, **options):
    """Its sequence for one window, with the prompt."""
    model, extractor = reference(folder)
    features = extractor(clip, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    with torch.no_grad():
        sequences = model.generate(
            features, max_new_tokens=max_new_tokens, force_unique_generate_call=True, **options
        )
    return sequences[0].tolist()


def syllables(seconds, seed=0, rate=SAMPLE_RATE):
    """Bursts of tones, three a second. It is never steady, and so never taken for silence."""
    pitches = np.random.default_rng(seed).uniform(300, 2500, int(3 * seconds) + 1)
    time = np.arange(round(seconds * rate)) / rate
    envelope = 0.05 + np.sin(3 * np.pi * time) ** 2
    return (0.4 * envelope * np.sin(2 * np.pi * pitches[(3 * time).astype(int)] * time)).astype(
        "f4"
    )


def encoded(samples, format="WAV", rate=SAMPLE_RATE, **options):
    import soundfile

    data = io.BytesIO()
    channels = 1 if samples.ndim == 1 else samples.shape[1]
    with soundfile.SoundFile(data, "w", rate, channels, format=format, **options) as file:
        for start in range(0, len(samples), rate):  # Vorbis crashes on a long write
            file.write(samples[start : start + rate])
    return data.getvalue()
