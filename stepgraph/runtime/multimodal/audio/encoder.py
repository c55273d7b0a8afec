"""Running a speech model's encoder, which fills a request's cross-attention cache on admission."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from stepgraph.kernels.batch import Batch, Row
from stepgraph.models.speech_seq2seq import SpeechSeq2Seq
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import upload
from stepgraph.runtime.scheduler.step import Step


class AudioEncoder(Feature):
    """Runs the encoder on batches of newly admitted clips."""

    def __init__(
        self,
        model: SpeechSeq2Seq,
        encoder_forward: Callable[[Tensor, Batch], Tensor],
        buffers: StepBuffers,
    ) -> None:
        self._model = model
        self._encoder_forward = encoder_forward
        self._buffers = buffers
        self._device = buffers.tokens.device
        self._is_gpu = self._device.type == "cuda"

    def dummy_run(self) -> None:
        """Run the encoder on its largest batch, and store nothing."""
        self._encode_silence(self._model.encoder.full_clips_per_batch)

    def warm_up(self) -> None:
        if self._is_gpu:
            for num_clips in range(1, self._model.encoder.full_clips_per_batch + 1):
                self._encode_silence(num_clips)
        else:
            self._encode([np.zeros(1, np.float32)])

    def before_step(self, step: Step) -> None:
        waiting = [x.sequence for x in step.admitted if x.sequence.needs_encoder]
        for sequences in self._batches(waiting):
            encoded = self._encode([sequence.request.media for sequence in sequences])
            self._store(encoded, sequences)

    def _encode_silence(self, num_clips: int) -> None:
        self._encode([np.zeros(self._model.encoder.max_samples, np.float32)] * num_clips)

    def _batches(self, sequences: list[Sequence]) -> Iterator[list[Sequence]]:
        encoder = self._model.encoder
        max_frames = encoder.full_clips_per_batch * encoder.max_frames
        batch: list[Sequence] = []
        num_frames = 0
        for sequence in sequences:
            if num_frames + sequence.request.num_encoder_tokens > max_frames:
                yield batch
                batch = []
                num_frames = 0
            batch.append(sequence)
            num_frames += sequence.request.num_encoder_tokens
        if batch:
            yield batch

    def _encode(self, clips: list[np.ndarray]) -> Tensor:
        """The encoder's output for the frames of all clips in turn, and perhaps for padding."""
        encoder = self._model.encoder
        frames = encoder.embed(clips)
        # Only the sizes that warm-up has run, so that no request waits for a kernel to compile.
        if self._is_gpu and (num_padding := -len(frames) % encoder.max_frames):
            frames = F.pad(frames, (0, 0, 0, num_padding))

        rows = []
        positions = np.zeros(len(frames), np.int32)
        clip_indices = np.full(len(frames), -1, np.int32)
        first = 0
        for index, clip in enumerate(clips):
            length = encoder.num_frames(len(clip))
            rows.append(Row(slot=index, first_token=first, query_len=length, seq_len=length))
            positions[first : first + length] = np.arange(length)
            clip_indices[first : first + length] = index
            first += length
        batch = replace(
            self._buffers.batch(1, 1, False),
            positions=upload(positions, self._device),
            owners=upload(clip_indices, self._device),
            rows=upload(np.array(rows), self._device),
            hidden=frames,
        )
        # The encoder ignores the values of its first argument, which gives the number of tokens.
        return self._encoder_forward(batch.owners, batch)

    def _store(self, encoded: Tensor, sequences: list[Sequence]) -> None:
        block_size = self._buffers.limits.block_size
        cache_slots = []  # for each sequence, [2, frames]: blocks, and offsets in them
        for sequence in sequences:
            table = np.array(sequence.blocks[-1])  # cross-attention's cache group is the last
            indices, offsets = np.divmod(np.arange(sequence.request.num_encoder_tokens), block_size)
            cache_slots.append(np.stack([table[indices], offsets]))
        # As int64, to which every layer's indexing would convert them.
        on_device = upload(np.concatenate(cache_slots, 1), self._device).long()
        self._model.store_encoder_output(encoded, self._buffers.batch(1, 1, False), *on_device)
