"""The base class of text encoders."""

from typing import ClassVar

from torch import Tensor

from stepgraph.models.backbone import MODEL_PARALLEL_ARGUMENTS, Backbone
from stepgraph.models.layers.token_flags import is_attended

_CACHE_ARGUMENTS = ("kv_cache_dtype", "kv_cache_memory_bytes", "num_gpu_blocks_override")


class TextEncoder(Backbone):
    """The tokens that its `forward` takes may have the flags of `layers/token_flags.py`."""

    is_encoder = True
    unsupported_arguments = (
        *MODEL_PARALLEL_ARGUMENTS,
        *_CACHE_ARGUMENTS,
        "attention_backend",
        "batch_invariant",
    )
    training_heads: ClassVar[tuple[str, ...]]
    """Prefixes of the weights that only pretraining uses, which are not loaded."""
    num_token_types = 0
    has_unattended_tokens = False
    """Set it before compiling. Otherwise attention does not look for that flag."""

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        name = super().map_weight_name(checkpoint_name)
        return None if name is None or name.startswith(self.training_heads) else name

    def key_mask(self, tokens: Tensor) -> Tensor | None:
        return is_attended(tokens) if self.has_unattended_tokens else None
