"""Fitting the planner of shared-prefix attention to a model's layers."""

from stepgraph.kernels.batch import MLA_DECODE_TILE, PREFIX_TILE
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.attention import Attention, MLAAttention
from stepgraph.models.registry import cached_layers
from stepgraph.runtime.builder import BuildContext
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.scheduler.shared_prefixes import AttentionShape, SharedPrefixPlanner


def sharing_layers(model: Backbone, plan: Plan) -> list[Attention | MLAAttention]:
    """The layers that read a shared prefix once: those whose queries see all earlier tokens."""
    if not plan.graphs.shares_prefixes:
        return []
    table_tokens = plan.limits.max_blocks * plan.limits.block_size
    return [
        layer
        for layer in cached_layers(model)
        if isinstance(layer, MLAAttention)
        or (isinstance(layer, Attention) and not 0 < layer.window < table_tokens)
    ]


def make_prefix_planner(context: BuildContext) -> SharedPrefixPlanner | None:
    """One plan serves all layers. It is fitted to the first, and small enough for any other."""
    plan = context.plan
    shapes = [_shape_of(layer, plan) for layer in sharing_layers(context.model, plan)]
    if ranks := context.topology.replica_group:  # a pipeline's stages must choose the same graphs
        shapes = [shape for theirs in ranks.all_gather_object(shapes) for shape in theirs]
    if not shapes:
        return None
    if draft := context.wiring.draft:
        shapes += [_shape_of(layer, plan) for layer in sharing_layers(draft.model, plan)]
    tokens_per_item = min(shape.tokens_per_item for shape in shapes)
    return SharedPrefixPlanner(plan.limits, shapes[0]._replace(tokens_per_item=tokens_per_item))


def _shape_of(layer: Attention | MLAAttention, plan: Plan) -> AttentionShape:
    num_planes, num_kv_heads, head_dim = layer.cache_spec.token_shape
    return AttentionShape(
        cache_group=layer.group,
        num_kv_heads=num_kv_heads,
        tokens_per_item=PREFIX_TILE * num_kv_heads // layer.num_heads,
        token_bytes=num_planes * num_kv_heads * head_dim * plan.cache_dtype.itemsize,
        reads_per_token=layer.num_heads / MLA_DECODE_TILE if isinstance(layer, MLAAttention) else 0,
    )
