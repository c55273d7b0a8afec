"""Reading a prompt for a speech model: its clip, and its decoder's tokens."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepgraph.config import checks
from stepgraph.models.speech_seq2seq import SpeechSeq2Seq
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.multimodal.audio.reader import read_audio
from stepgraph.runtime.request import Request


class AudioInput(Modality):
    """Checks each prompt's clip, and converts it to the samples that the encoder takes."""

    name = "audio"
    special_tokens = False

    def __init__(self, model: SpeechSeq2Seq, start_token: int) -> None:
        self._start_token = start_token
        self._context_precedes_start = model.context_precedes_start
        self._encoder = model.encoder

    def unwrap(self, prompt: Mapping[str, Any]) -> Mapping[str, Any]:
        """Merge `encoder_prompt` and `decoder_prompt`. An empty text becomes the start token."""
        if "encoder_prompt" in prompt:
            rest = dict(prompt)
            encoder_prompt = checks.mapping("encoder_prompt", rest.pop("encoder_prompt"))
            if encoder_prompt.pop("prompt", None) or encoder_prompt.pop("prompt_token_ids", None):
                raise ValueError("this encoder takes only audio; put the text in decoder_prompt")
            decoder_prompt = rest.pop("decoder_prompt", None) or ""
            if isinstance(decoder_prompt, str):
                decoder_prompt = {"prompt": decoder_prompt}
            prompt = rest | encoder_prompt | checks.mapping("decoder_prompt", decoder_prompt)
        if prompt.get("prompt") in (None, "") and prompt.get("prompt_token_ids") is None:
            return {**prompt, "prompt_token_ids": [self._start_token]}
        return prompt

    def attach(self, tokens: np.ndarray, items: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        if len(items) != 1:
            raise ValueError(
                f"this model needs one clip a prompt, not {len(items)}; "
                'pass "multi_modal_data": {"audio": (samples, rate)}'
            )
        if self._start_token not in (tokens if self._context_precedes_start else tokens[:1]):
            tokens = np.insert(tokens, 0, self._start_token)
        return tokens, read_audio(items[0], self._encoder.sample_rate, self._encoder.max_samples)

    def check(self, request: Request) -> None:
        """Size its cross-attention cache, and make its block hashes depend on the audio."""
        request.num_encoder_tokens = self._encoder.num_frames(len(request.media))
        if request.salt is not None:
            request.salt = b"audio:" + hashlib.sha256(request.media.data).digest() + request.salt
