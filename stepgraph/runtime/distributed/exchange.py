"""Wiring the exchange of tokens among replicas that share experts."""

from stepgraph.kernels.moe.exchange_buffers import BufferLayout, ExchangeLimits
from stepgraph.kernels.moe.expert_parallel import ExchangeGroups, ExpertExchange, ExpertShard
from stepgraph.models.layers.moe import Experts
from stepgraph.runtime.builder import BuildContext, ExplainSections, FeatureBuilder

_BUFFERS = "the experts' all-to-all buffers"


class ExchangeBuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.topology.lockstep_group is not None

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        plan = context.plan
        layers = [module for module in context.model.modules() if isinstance(module, Experts)]
        # A pipeline's stage may have no experts.
        hidden_size = max((layer.gate_up_proj.shape[-1] for layer in layers), default=0)
        limits = ExchangeLimits(
            max_tokens=plan.limits.max_num_batched_tokens,
            row_bytes=hidden_size * plan.dtype.itemsize,
            top_k=max((layer.top_k for layer in layers), default=0),
        )
        self._exchange = ExpertExchange(
            _exchange_groups(context),
            limits,
            plan.device,
            uses_peer_memory=plan.device.type == "cuda" and plan.platform.capturable,
            timeout_seconds=2 * context.config.distributed_timeout_seconds,
        )
        context.cleanup.callback(self._exchange.close)
        context.wiring.expert_exchange = self._exchange
        size = self._exchange.buffer_bytes
        if context.topology.max_replicas and self._exchange.uses_peer_memory:
            size = BufferLayout(limits, context.topology.max_replicas).num_bytes
        if size:
            context.wiring.step_buffer_bytes[_BUFFERS] = size
        for layer in layers:
            layer.shard = tuple(ExpertShard(exchange_id=self._exchange.id))

    def explain(self) -> ExplainSections:
        exchange = self._exchange
        lines = []
        if exchange.peers.size > 1:
            means = "through peer memory" if exchange.uses_peer_memory else "by all_to_all_single"
            lines.append(("all-to-all among", f"{exchange.peers.size} replicas,", means))
        if exchange.num_hosts > 1:
            reason = "which cannot map each other's memory"
            if self.context.config.all2all_backend == "allgather_reducescatter":
                reason = "as all2all_backend asks"
            lines.append(("all-gather among", f"{exchange.num_hosts} replicas,", reason))
        return {"Expert exchange": lines}


def _exchange_groups(context: BuildContext) -> ExchangeGroups:
    topology = context.topology
    replicas = topology.lockstep_group
    assert replicas is not None
    sends_to_all = context.config.all2all_backend == "allgather_reducescatter"
    return ExchangeGroups(
        replicas,
        hosts=replicas if sends_to_all else topology.cross_host_group,
        tensor_rank=topology.tensor_group.index if topology.tensor_group else 0,
        tensor_size=context.config.tensor_parallel_size,
    )
