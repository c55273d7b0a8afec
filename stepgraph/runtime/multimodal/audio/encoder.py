"""Audio prompts for Whisper. The encoder fills a request's cross-attention cache on admission."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Batch
from stepgraph.models.families.whisper.model import Whisper
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.step import Step

MAX_CLIPS_PER_BATCH = 8
"""Enough to saturate a GPU. More would only take memory from the KV cache."""


class Audio(Feature):
    """Runs the encoder on batches of newly admitted clips."""

    def __init__(
        self,
        model: Whisper,
        encoder_forward: Callable[[Tensor, Batch], Tensor],
        buffers: StepBuffers,
    ) -> None:
        self._model = model
        self._encoder_forward = encoder_forward
        self._buffers = buffers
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
