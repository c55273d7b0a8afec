"""Sound for an encoder-decoder. The encoder fills a request's source blocks as it is admitted."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.families.whisper.model import Whisper
from stepgraph.models.families.whisper.spectrogram import RATE
from stepgraph.runtime.multimodal.audio_reader import read_audio
from stepgraph.runtime.multimodal.modality import Modality
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.scheduler import Step

CLIPS_AT_ONCE = 8
"""Enough to fill a card. More would only take memory from the cache."""


class Audio(Modality):
    name = "audio"
    special_tokens = False

    def __init__(
        self,
        model: Whisper,
        encode: Callable[[Tensor, Batch], Tensor],
        buffers: StepBuffers,
        start_token: int,
    ) -> None:
        self._model, self._encode, self._buffers = model, encode, buffers
        self._start_token, frames = start_token, model.encoder.frames
        index = torch.arange(CLIPS_AT_ONCE * frames, device=buffers.tokens.device).int()
        self._positions, self._owners = index % frames, index // frames

    def dummy_run(self, clips: int = CLIPS_AT_ONCE) -> None:
        """With no blocks to fill, it stores nothing."""
        self._encoded([np.zeros(1, np.float32)] * clips)

    def warm_up(self) -> None:
        for clips in range(1, 1 + (CLIPS_AT_ONCE if self._owners.is_cuda else 1)):
            self.dummy_run(clips)

    def unwrap(self, prompt: Mapping[str, Any]) -> Mapping[str, Any]:
        if "encoder_prompt" in prompt:
            rest = dict(prompt)
            source = checks.mapping("encoder_prompt", rest.pop("encoder_prompt"))
            if source.pop("prompt", None) or source.pop("prompt_token_ids", None):
                raise ValueError("this encoder takes only audio; put the text in decoder_prompt")
            text = rest.pop("decoder_prompt", None) or ""
            own = {"prompt": text} if isinstance(text, str) else text
            prompt = rest | source | checks.mapping("decoder_prompt", own)
        if prompt.get("prompt") in (None, "") and prompt.get("prompt_token_ids") is None:
            return {**prompt, "prompt_token_ids": [self._start_token]}
        return prompt

    def attach(self, tokens: np.ndarray, given: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        if len(given) != 1:
            raise ValueError(
                f"this model needs one clip a prompt, not {len(given)}; "
                'pass "multi_modal_data": {"audio": (samples, rate)}'
            )
        if self._start_token not in tokens:
            tokens = np.insert(tokens, 0, self._start_token)
        return tokens, read_audio(given[0], RATE, self._model.encoder.samples)

    def check(self, request: Request) -> None:
        if request.salt is not None:
            request.salt = b"audio:" + hashlib.sha256(request.media.data).digest() + request.salt

    def before_step(self, step: Step) -> None:
        new = [x.sequence for x in step.admitted if x.sequence.needs_encoder]
        for first in range(0, len(new), CLIPS_AT_ONCE):
            some = new[first : first + CLIPS_AT_ONCE]
            encoded = self._encoded([x.request.media for x in some])
            blocks = upload(np.array([x.cross_attention_blocks for x in some]), encoded.device)
            self._model.store_encoder_output(encoded, self._buffers.batch(1, 1, False), blocks)

    def _encoded(self, clips: list[np.ndarray]) -> Tensor:
        encoder = self._model.encoder
        padded = np.zeros((len(clips), encoder.samples), np.float32)
        for line, clip in zip(padded, clips, strict=True):
            line[: len(clip)] = clip
        frames = encoder.embed(
            upload(padded.view(np.int32), self._owners.device).view(torch.float32)
        )
        positions, owners = self._positions[: len(frames)], self._owners[: len(frames)]
        batch = self._buffers.batch(1, 1, False)
        return self._encode(
            owners, replace(batch, positions=positions, owners=owners, hidden=frames)
        )
