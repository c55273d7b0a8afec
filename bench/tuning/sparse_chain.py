"""Layers with experts, and with latent attention if the shape has it."""

from torch import Tensor

from bench.tuning.layer_chain import LayerChain, normal
from stepgraph.kernels.attention.mla_reference import Latent
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.platforms import find_platform


class SparseChain(LayerChain):
    def __init__(self, config: dict, layers: int | None = None, bits: int = 16) -> None:
        super().__init__(config, layers, bits)
        self.top_k, self._latent = config["num_experts_per_tok"], None
        if rank := config.get("kv_lora_rank"):
            rotated = config["qk_rope_head_dim"]
            lines = config["qk_nope_head_dim"] + config["v_head_dim"]
            table = normal(32768, rotated).float()
            expansion = normal(self.heads * lines, rank, scale=0.04)
            self._latent = Latent(normal(rank), 1e-6, table, True, expansion)
            self.cached_shape = (1, 1, rank + rotated)

    def run(self) -> None:
        kernels, stream = find_platform("triton"), self._stream
        for layer, cache in zip(self.layers, self._batch.caches, strict=True):
            x = self._attend(kernels.project(stream, self._norm, layer["qkv"]), cache)
            stream, x = kernels.add_and_project(x, layer["out"], stream, self._norm, None)
            logits = kernels.project(x, None, layer["router"])
            choice = kernels.route(logits, None, Routing(self.top_k), self._batch.owners)
            stream = kernels.mix_experts(x, *choice, layer["up"], layer["down"], (stream, None))

    def _attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        if self._latent is None:
            return super()._attend(qkv, cache)
        query, compressed = qkv.tensor_split([qkv.shape[1] - cache.shape[4]], 1)
        query, attend = query.unflatten(1, (self.heads, -1)), find_platform("triton").attend_latents
        return attend(query, compressed, self._latent, cache, self._batch, 0.03).flatten(1)

    def _layer(self) -> dict[str, Projection]:
        config, layer = self._config, super()._layer()
        experts = config.get("num_local_experts") or config["n_routed_experts"]
        inner = config.get("moe_intermediate_size", self._inner)
        if rank := config.get("kv_lora_rank"):
            rotated = config["qk_rope_head_dim"]
            lines = self.heads * (config["qk_nope_head_dim"] + rotated) + rank + rotated
            layer["qkv"] = Projection(self._weight(lines, self.size))
        return layer | {
            "router": Projection(self._weight(experts, self.size)),
            "up": Projection(self._weight(experts, 2 * inner, self.size), None, "silu", True),
            "down": Projection(self._weight(experts, self.size, inner)),
        }
