"""The base classes of speech models: a text decoder with cross-attention to an audio encoder."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.backbone import MODEL_PARALLEL_ARGUMENTS
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.layers.encoder_decoder import EncoderDecoderAttention


class AudioEncoder(nn.Module):
    """It is compiled as a model of its own, whose tokens are frames and whose rows are clips.

    `forward` reads the result of `embed` from `batch.hidden`, and returns a vector for each frame.
    """

    full_clips_per_batch = 8
    """A batch has room for the frames of so many clips of the greatest length.

    It should just saturate a GPU. More would only take memory from the KV cache.
    """
    sample_rate: int
    max_samples: int
    input_size: int
    """Of a frame, as `embed` returns it."""
    extractor_settings: dict[str, Any]
    """Those with which transformers' feature extractor gives the same features."""

    @property
    def max_frames(self) -> int:
        return self.num_frames(self.max_samples)

    def num_frames(self, num_samples: int) -> int:
        """Of a clip of this length."""
        raise NotImplementedError

    def embed(self, clips: list[np.ndarray]) -> Tensor:
        """The frames of all clips, end to end: [num_frames, input_size], on the device."""
        raise NotImplementedError


class SpeechSeq2Seq(CausalLM):
    """The decoder. It also owns `encoder`, which runs before a request's first step."""

    modality = "audio"
    unsupported_arguments = (
        *MODEL_PARALLEL_ARGUMENTS,
        "runner",
        "speculative_config",
        "enable_lora",
        "enable_prompt_embeds",
        "kv_transfer_config",
        "batch_invariant",
    )
    context_precedes_start: ClassVar[bool] = False
    """Whether a prompt may have tokens before its start token."""

    encoder: AudioEncoder
    layers: nn.ModuleList

    @staticmethod
    def start_token(generation: dict[str, Any], config: ModelConfig) -> int:
        """`generation` has the fields of generation_config.json."""
        raise NotImplementedError

    def store_encoder_output(
        self, encoded: Tensor, batch: Batch, blocks: Tensor, offsets: Tensor
    ) -> None:
        """Fill every layer's cross-attention cache. See `store_encoder_kv`."""
        for module in self.layers.modules():
            if isinstance(module, EncoderDecoderAttention):
                module.store(encoded, batch, blocks, offsets)
