"""The default attention backend: the platform's own operations over the paged KV cache."""

from torch import Tensor

from stepgraph.kernels.attention.backend import AttentionBackend, wrap_in_pytorch
from stepgraph.kernels.attention.calls import AttentionCall, MLACall
from stepgraph.kernels.attention.paged_reference import apply_qk_norm_and_rope, norm_and_rotate
from stepgraph.kernels.batch import ScoreParams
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
        assert call.key is not None and call.value is not None
        cache = call.layer.cache
        batch = call.layer.as_batch()
        scoring = _effective_scoring(call)
        if platform.store_and_attend:
            return platform.store_and_attend(
                call.query, call.key, call.value, call.rope, cache, batch, scoring
            )
        query, key = apply_qk_norm_and_rope(call.query, call.key, call.rope, batch.positions)
        platform.write_cache(key, call.value, cache, batch)
        return platform.attend(query, cache, batch, scoring)

    def attend_quantized(self, platform: Platform, call: AttentionCall) -> Tensor:
        if platform.store_and_attend_quantized is None:
            return super().attend_quantized(platform, call)
        assert call.key is not None and call.value is not None
        return platform.store_and_attend_quantized(
            call.query,
            call.key,
            call.value,
            call.rope,
            call.layer.cache,
            call.layer.as_batch(),
            _effective_scoring(call),
            call.kv_scales,
            call.output_quant.or_none(),
        )

    def attend_gated(self, platform: Platform, call: AttentionCall) -> Tensor:
        if platform.store_and_attend_gated is None:
            return super().attend_gated(platform, call)
        assert call.key is not None and call.value is not None and call.gate is not None
        return platform.store_and_attend_gated(
            call.query,
            call.key,
            call.value,
            call.rope,
            call.layer.cache,
            call.layer.as_batch(),
            _effective_scoring(call),
            call.kv_scales,
            call.output_quant.or_none(),
            call.gate,
        )

    def attend_with_sinks(self, platform: Platform, call: AttentionCall) -> Tensor:
        if platform.store_and_attend_with_sinks is None:
            return wrap_in_pytorch(_attend_with_sinks_unfused, platform, call)
        assert call.key is not None and call.value is not None and call.sinks is not None
        return platform.store_and_attend_with_sinks(
            call.query,
            call.key,
            call.value,
            call.rope,
            call.layer.cache,
            call.layer.as_batch(),
            _effective_scoring(call),
            call.kv_scales,
            call.output_quant.or_none(),
            call.gate,
            call.sinks,
        )

    def attend_shared_kv(self, platform: Platform, call: AttentionCall) -> Tensor:
        if platform.attend_shared_kv is None:
            return wrap_in_pytorch(_attend_shared_kv_unfused, platform, call)
        return platform.attend_shared_kv(
            call.query,
            call.rope,
            call.layer.cache,
            call.layer.as_batch(),
            _effective_scoring(call),
            call.kv_scales,
            call.output_quant.or_none(),
            call.gate,
        )

    def attend_mla(self, platform: Platform, call: MLACall) -> Tensor:
        cache = call.layer.cache
        batch = call.layer.as_batch()
        return platform.attend_latents(
            call.query, call.compressed, call.mla, cache, batch, call.scale
        )


def _attend_with_sinks_unfused(platform: Platform, call: AttentionCall) -> Tensor:
    assert call.key is not None and call.value is not None and call.sinks is not None
    cache = call.layer.cache
    batch = call.layer.as_batch()
    query, key = apply_qk_norm_and_rope(call.query, call.key, call.rope, batch.positions)
    platform.write_cache(key, call.value, cache, batch)
    return platform.attend_with_sinks(query, cache, batch, _effective_scoring(call), call.sinks)


def _attend_shared_kv_unfused(platform: Platform, call: AttentionCall) -> Tensor:
    batch = call.layer.as_batch()
    query = norm_and_rotate(call.query, call.rope.query_gain, call.rope, batch.positions)
    return platform.attend(query, call.layer.cache, batch, _effective_scoring(call))


def _effective_scoring(call: AttentionCall) -> ScoreParams:
    """Drop a sliding window that no sequence can exceed, so that prefixes may be shared."""
    window = call.scoring.window
    if window and window >= call.layer.block_table.shape[1] * call.layer.cache.shape[3]:
        return call.scoring._replace(window=0)
    return call.scoring
