"""How an engine is spread over ranks, and where they run."""

from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.eplb import EPLBConfig
from stepgraph.config.fields import argument_group, integer_in, nested, number_in, one_of

MAX_RANKS = 1024


def _device_indices(name: str, value: Any) -> list[int]:
    return [checks.integer(name, index, 0) for index in checks.listed(name, value, MAX_RANKS)]


@argument_group
class ParallelArguments:
    """Parallelism"""

    tensor_parallel_size: Annotated[
        int,
        integer_in(1, MAX_RANKS),
        "How many ranks share the heads, the MLPs and the vocabulary.",
    ] = 1
    pipeline_parallel_size: Annotated[
        int, integer_in(1, MAX_RANKS), "How many stages the layers are split into."
    ] = 1
    data_parallel_size: Annotated[
        int, integer_in(1, MAX_RANKS), "How many whole replicas share the requests."
    ] = 1
    enable_expert_parallel: Annotated[
        bool, checks.flag, "Spread whole MoE experts over the tensor shards of all replicas."
    ] = False
    all2all_backend: Annotated[
        str,
        one_of("all_to_all", "allgather_reducescatter"),
        "Whether a token goes only to the replicas that hold its experts, or to all.",
    ] = "all_to_all"
    enable_dbo: Annotated[
        bool, checks.flag, "Run a step in halves: one computes during the other's all-to-all."
    ] = False
    dbo_decode_token_threshold: Annotated[
        int, integer_in(0), "The fewest tokens of a decode step that enable_dbo splits."
    ] = 32
    dbo_prefill_token_threshold: Annotated[
        int, integer_in(0), "The fewest tokens of a step with prefill that enable_dbo splits."
    ] = 512
    enable_eplb: Annotated[
        bool, checks.flag, "Move and copy hot experts between steps, to even out the ranks' load."
    ] = False
    eplb_config: Annotated[
        EPLBConfig | None,
        nested(EPLBConfig),
        "How enable_eplb does that: an EPLBConfig, or a dict of its fields.",
    ] = None
    enable_elastic_ep: Annotated[
        bool, checks.flag, "Let scale_elastic_ep change the number of replicas while requests run."
    ] = False
    distributed_executor_backend: Annotated[
        str | None,
        one_of("uni", "mp", "external_launcher"),
        "'uni' (this process), 'mp' (workers) or 'external_launcher'; by default by the sizes.",
    ] = None
    distributed_timeout_seconds: Annotated[
        float, number_in(2, 10**6), "How long a rank may be stuck before the call raises."
    ] = 300.0
    devices: Annotated[
        list[int] | None,
        _device_indices,
        "The index of each rank's GPU; with enable_elastic_ep, also of those that may join.",
    ] = None
    worker_extension_cls: Annotated[
        str | None,
        checks.text,
        "A class, as 'module.Class', whose methods collective_rpc can call on each rank.",
    ] = None

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size(self) -> int:
        return self.ranks_per_replica * self.data_parallel_size

    @property
    def replicas_share_experts(self) -> bool:
        """If so, the replicas must take every step together."""
        has_replicas = self.data_parallel_size > 1 or self.enable_elastic_ep
        return self.enable_expert_parallel and has_replicas

    @property
    def num_redundant_experts(self) -> int | None:
        """None if experts are not balanced."""
        if not self.enable_eplb:
            return None
        return self.eplb_config.num_redundant_experts if self.eplb_config else 0

    @property
    def starts_workers(self) -> bool:
        if self.distributed_executor_backend is None:
            return self.world_size > 1 or bool(self.devices) or self.enable_elastic_ep
        return self.distributed_executor_backend == "mp"


def check_parallelism(parallel: ParallelArguments, batch_invariant: bool) -> None:
    world_size = parallel.world_size
    checks.integer("the product of the parallel sizes", world_size, 1, MAX_RANKS)
    if parallel.devices is not None:
        num_spare = len(parallel.devices) - world_size
        if num_spare < 0 or (num_spare and not parallel.enable_elastic_ep):
            raise ValueError(f"devices must name a GPU for each of the {world_size} ranks")
    if parallel.distributed_executor_backend == "uni" and (world_size > 1 or parallel.devices):
        raise ValueError('distributed_executor_backend="uni" runs one rank, on the current device')
    num_expert_ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    if parallel.enable_expert_parallel and num_expert_ranks == 1:
        raise ValueError(
            "enable_expert_parallel needs a tensor_parallel_size or data_parallel_size above 1"
        )
    for name in ("all2all_backend", "enable_dbo"):
        if _is_set(parallel, name) and not parallel.replicas_share_experts:
            raise ValueError(
                f"{name} is for the exchange among replicas that share experts, so it needs "
                "enable_expert_parallel=True and a data_parallel_size above 1"
            )
    for name in ("dbo_decode_token_threshold", "dbo_prefill_token_threshold"):
        if _is_set(parallel, name) and not parallel.enable_dbo:
            raise ValueError(f"{name} needs enable_dbo=True")
    if parallel.enable_eplb and not parallel.enable_expert_parallel:
        raise ValueError("enable_eplb needs enable_expert_parallel=True")
    if not parallel.enable_eplb and parallel.eplb_config not in (None, EPLBConfig()):
        raise ValueError("eplb_config needs enable_eplb=True")
    if parallel.enable_elastic_ep:
        _check_elastic(parallel)
    if batch_invariant and parallel.tensor_parallel_size > 1:
        raise ValueError(
            "batch_invariant cannot go with tensor_parallel_size, whose sums go by the batch"
        )


def _is_set(parallel: ParallelArguments, name: str) -> bool:
    return bool(getattr(parallel, name) != getattr(ParallelArguments, name))


def _check_elastic(parallel: ParallelArguments) -> None:
    if not parallel.enable_eplb:
        raise ValueError("enable_elastic_ep needs enable_eplb=True, which moves the experts")
    if parallel.pipeline_parallel_size > 1:
        raise ValueError("enable_elastic_ep cannot go with a pipeline")
    if parallel.distributed_executor_backend == "external_launcher":
        raise ValueError(
            'enable_elastic_ep starts and stops local workers, and with "external_launcher" only '
            "torchrun can do that"
        )
    devices = parallel.devices or []
    if len(devices) % parallel.ranks_per_replica:
        raise ValueError(f"devices must name {parallel.ranks_per_replica} GPUs for each replica")
    needs_nccl = parallel.eplb_config and parallel.eplb_config.communicator == "torch_nccl"
    if needs_nccl and len(set(devices)) < len(devices):
        raise ValueError(
            'eplb_config\'s communicator "torch_nccl" needs a GPU of its own for each rank'
        )
