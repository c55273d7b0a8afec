"""Tensor parallelism for DeepSeek-V4's attention: each rank keeps whole groups of heads.

The shared key, the compressors and the indexer are replicated, so every rank selects alike.
"""

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.compressed_attention import CompressedSelfAttention
from stepgraph.models.quantization.schemes import Scheme
from stepgraph.models.sharding.layer_shard import OUTPUT_AXIS, LayerShard
from stepgraph.models.sharding.tensor_parallel import RankGroup, make_row_parallel


def shard_compressed_attention(model: Backbone, tp_group: RankGroup, scheme: Scheme | None) -> None:
    def keep_outputs(name: str, total: int) -> int:
        start, end = tp_group.local_range(total, f"outputs of {name}")
        model.shard.layer_shards[name] = LayerShard(OUTPUT_AXIS, total, ((start, end),))
        return end - start

    for path, block in list(model.named_modules()):
        if not isinstance(block, CompressedSelfAttention):
            continue
        grouped = block.o_a_proj
        start, end = tp_group.local_range(len(grouped.group_ids), "groups of attention heads")
        grouped.group_ids = grouped.group_ids[: end - start].clone()
        grouped.resize(keep_outputs(f"{path}.o_a_proj", grouped.shape[0]), grouped.shape[1])

        queries = block.query_proj
        queries.parts["q_b_proj"] = keep_outputs(f"{path}.q_b_proj", queries.parts["q_b_proj"])
        queries.resize(sum(queries.parts.values()), queries.shape[1])
        block.sinks = block.sinks.new_empty(keep_outputs(f"{path}.sinks", len(block.sinks)))
        make_row_parallel(model, f"{path}.o_b_proj", block.o_b_proj, tp_group, scheme)
