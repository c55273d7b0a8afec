"""Audio prompts for Whisper. The encoder fills a request's cross-attention cache on admission."""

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
from stepgraph.models.families.whisper.spectrogram import SAMPLE_RATE
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.multimodal.audio_reader import read_audio
from stepgraph.runtime.request import Request
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.step import Step

MAX_CLIPS_PER_BATCH = 8
"""Enough to saturate a GPU. More would only take memory from the KV cache."""


class Audio(Modality):
    """Reads each prompt's clip, and runs the encoder on batches of newly admitted clips."""

    name = "audio"
    special_tokens = False

    def __init__(
        self,
        model: Whisper,
        encoder_forward: Callable[[Tensor, Batch], Tensor],
        buffers: StepBuffers,
        start_token: int,
    ) -> None:
        self._model = model
        self._encoder_forward = encoder_forward
        self._buffers = buffers
        self._start_token = start_token
        # For each frame of a full batch: its position in its clip, and the index of its clip.
        num_frames = model.encoder.num_frames
        index = torch.arange(MAX_CLIPS_PER_BATCH * num_frames, device=buffers.tokens.device).int()
        self._positions = index % num_frames
        self._clip_indices = index // num_frames

    def dummy_run(self, num_clips: int = MAX_CLIPS_PER_BATCH) -> None:
        """Run the encoder on silence, and store nothing."""
        self._encode([np.zeros(1, np.float32)] * num_clips)

    def warm_up(self) -> None:
        max_clips = MAX_CLIPS_PER_BATCH if self._positions.is_cuda else 1
        for num_clips in range(1, max_clips + 1):
            self.dummy_run(num_clips)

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
        if self._start_token not in tokens:
            tokens = np.insert(tokens, 0, self._start_token)
        return tokens, read_audio(items[0], SAMPLE_RATE, self._model.encoder.num_samples)

    def check(self, request: Request) -> None:
        """Make the prefix cache's block hashes depend on the audio."""
        if request.salt is not None:
            request.salt = b"audio:" + hashlib.sha256(request.media.data).digest() + request.salt

    def before_step(self, step: Step) -> None:
        waiting = [x.sequence for x in step.admitted if x.sequence.needs_encoder]
        for first in range(0, len(waiting), MAX_CLIPS_PER_BATCH):
            sequences = waiting[first : first + MAX_CLIPS_PER_BATCH]
            encoded = self._encode([sequence.request.media for sequence in sequences])
            # Cross-attention's cache group is the last.
            block_ids = np.array([sequence.blocks[-1] for sequence in sequences])
            blocks = upload(block_ids, encoded.device)
            self._model.store_encoder_output(encoded, self._buffers.batch(1, 1, False), blocks)

    def _encode(self, clips: list[np.ndarray]) -> Tensor:
        """The encoder's output, [num_clips * num_frames, d_model]."""
        encoder = self._model.encoder
        padded = np.zeros((len(clips), encoder.num_samples), np.float32)
        for row, clip in zip(padded, clips, strict=True):
            row[: len(clip)] = clip
        # `upload` takes int32, so the floats travel as their bits.
        samples = upload(padded.view(np.int32), self._positions.device).view(torch.float32)
        frames = encoder.embed(samples)
        clip_indices = self._clip_indices[: len(frames)]
        batch = replace(
            self._buffers.batch(1, 1, False),
            positions=self._positions[: len(frames)],
            owners=clip_indices,
            hidden=frames,
        )
        # The encoder ignores the values of its first argument, which gives the number of tokens.
        return self._encoder_forward(clip_indices, batch)
