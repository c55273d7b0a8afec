"""A chain of MoE layers, with MLA if the shape has it."""

from torch import Tensor

from bench.tuning.layer_chain import MAX_POSITIONS, LayerChain, normal
from stepgraph.kernels.attention.mla_reference import MLAParams
from stepgraph.kernels.linear.projection_reference import Projection
from stepgraph.kernels.linear.weight import Weight
from stepgraph.kernels.moe.reference import Routing
from stepgraph.kernels.platforms import find_platform

_EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts")


class MoEChain(LayerChain):
    """A `LayerChain` in which each layer has a router, and "up" and "down" hold all experts."""

    def __init__(self, config: dict, layers: int | None = None, precision: str = "bf16") -> None:
        super().__init__(config, layers, precision)
        self.top_k = config["num_experts_per_tok"]
        self._mla = None
        kv_lora_rank = config.get("kv_lora_rank")
        if kv_lora_rank:
            rope_dim = config["qk_rope_head_dim"]
            rows_per_head = config["qk_nope_head_dim"] + config["v_head_dim"]
            cos_sin = normal(MAX_POSITIONS, rope_dim).float()
            kv_b_proj = normal(self.num_heads * rows_per_head, kv_lora_rank, scale=0.04)
            self._mla = MLAParams(normal(kv_lora_rank), 1e-6, cos_sin, True, kv_b_proj)
            self.cached_shape = (1, 1, kv_lora_rank + rope_dim)
            self._qkv_size = self.layers[0]["qkv"].out_features

    def run(self) -> None:
        kernels = find_platform("triton")
        residual = self._residual
        for layer, cache in zip(self.layers, self._batch.caches, strict=True):
            x = self._attend(kernels.project(residual, self._norm, layer["qkv"]), cache)
            residual, x = kernels.add_and_project(x, layer["out"], residual, self._norm, None)
            logits = kernels.project(x, None, layer["router"])
            topk = kernels.route(logits, None, Routing(self.top_k), self._batch.owners)
            residual = kernels.mix_experts(x, *topk, layer["up"], layer["down"], (residual, None))

    def _attend(self, qkv: Tensor, cache: Tensor) -> Tensor:
        if self._mla is None:
            return super()._attend(qkv, cache)
        query, compressed_kv = qkv.tensor_split([qkv.shape[1] - cache.shape[4]], 1)
        query = query.unflatten(1, (self.num_heads, -1))
        attend = find_platform("triton").attend_latents
        return attend(query, compressed_kv, self._mla, cache, self._batch, 0.03).flatten(1)

    def _make_layer(self) -> dict[str, Projection]:
        config = self._config
        layer = super()._make_layer()
        kv_lora_rank = config.get("kv_lora_rank")
        if kv_lora_rank:
            rope_dim = config["qk_rope_head_dim"]
            query_rows = self.num_heads * (config["qk_nope_head_dim"] + rope_dim)
            num_rows = query_rows + kv_lora_rank + rope_dim
            layer["qkv"] = self._make_projection(num_rows, self.hidden_size)

        num_experts = next(config[name] for name in _EXPERT_COUNTS if name in config)
        intermediate_size = config.get("moe_intermediate_size", self._intermediate_size)
        router = normal(num_experts, self.hidden_size, scale=self.hidden_size**-0.5)
        up_shape = (num_experts, 2 * intermediate_size, self.hidden_size)
        layer["router"] = Projection(Weight(router))
        layer["up"] = self._make_projection(*up_shape, activation="silu")
        layer["down"] = self._make_projection(num_experts, self.hidden_size, intermediate_size)
        return layer
