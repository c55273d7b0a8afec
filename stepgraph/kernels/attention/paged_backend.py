"""The default attention backend: the platform's own operations over the paged KV cache."""

from torch import Tensor

from stepgraph.kernels.attention.backend import AttentionBackend
from stepgraph.kernels.attention.calls import AttentionCall, MLACall
from stepgraph.kernels.attention.paged_reference import apply_qk_norm_and_rope
from stepgraph.kernels.platforms import Platform


class PagedBackend(AttentionBackend):
    """Plans on the device, so that a whole step can be one CUDA graph.

    The Triton kernels start at `paged.py` and `mla.py`.
    """

    name = "paged"
    display_name = "paged attention"
    fuses_rope = True
    supports_mla = True
    supports_batch_invariance = True
    shares_prefixes = True

    def attend(self, platform: Platform, call: AttentionCall) -> Tensor:
        cache = call.layer.cache
        batch = call.layer.as_batch()
        scoring = call.scoring
        if scoring.window and scoring.window >= batch.block_table.shape[1] * cache.shape[3]:
            scoring = scoring._replace(window=0)  # no sequence is longer, so prefixes may be shared
        if platform.store_and_attend:
            return platform.store_and_attend(
                call.query, call.key, call.value, call.rope, cache, batch, scoring
            )
        query, key = apply_qk_norm_and_rope(call.query, call.key, call.rope, batch.positions)
        platform.write_cache(key, call.value, cache, batch)
        return platform.attend(query, cache, batch, scoring)

    def attend_mla(self, platform: Platform, call: MLACall) -> Tensor:
        cache = call.layer.cache
        batch = call.layer.as_batch()
        return platform.attend_latents(
            call.query, call.compressed, call.mla, cache, batch, call.scale
        )
