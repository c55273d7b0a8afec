"""Expert parallelism: dispatch tokens to the ranks that hold their experts, and combine results.

Tokens move between data-parallel replicas. Tensor-parallel ranks have the same tokens already, so
each exchanges with the same tensor rank of the other replicas, and an all-reduce sums the results.

Inside a host, an `AllToAll` sends a token only where it is needed. NCCL cannot do that in a graph,
since it takes its sizes from the host. So a token goes once to each other host, in an all-gather,
and the rank that gets it there dispatches it with its own.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from stepgraph.kernels.collectives import (
    CollectiveGroup,
    Peers,
    all_gather_rows,
    reduce_scatter_rows,
)
from stepgraph.kernels.moe.all_to_all_reference import ReferenceAllToAll
from stepgraph.kernels.moe.exchange_buffers import BufferLayout, ExchangeLimits
from stepgraph.kernels.moe.routed_tokens import AllToAll, PeerExperts, RoutedTokens, local_ids
from stepgraph.kernels.side_stream import SideStream

_Result = TypeVar("_Result")


class ExpertShard(NamedTuple):
    """Which of a layer's experts this rank holds. By default it holds all."""

    first_expert: int | None = None  # if only the tensor shards of one replica share them
    exchange_id: int | None = None  # if replicas do: a key of `exchanges`


class ExchangeGroups(NamedTuple):
    """The ranks of an exchange. Their sizes are read when it runs, and are in no trace."""

    replicas: CollectiveGroup
    """The ranks that have this rank's tensor rank, one in each replica, ordered by host."""
    hosts: CollectiveGroup | None
    """One of those on each host, with this rank's index there. None if there is one host."""
    tensor_rank: int = 0
    tensor_size: int = 1


exchanges: dict[int, "ExpertExchange"] = {}
"""Compiled code can pass only constants, so it names an exchange by its id in this process."""


class ExpertExchange:
    """Owns what an engine needs to exchange tokens with other replicas: buffers and a stream.

    It connects in its first dispatch, which must not be captured.
    """

    def __init__(
        self,
        groups: ExchangeGroups,
        limits: ExchangeLimits,
        device: torch.device,
        uses_peer_memory: bool,
        timeout_seconds: float,
    ) -> None:
        self.groups = groups
        self.limits = limits
        self.uses_peer_memory = uses_peer_memory
        self.splits_layers = False
        self._device = device
        self._timeout_seconds = timeout_seconds
        self._aborted = torch.zeros(
            1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda"
        )
        self._all_to_all: AllToAll | None = None
        self._side_stream = SideStream(device) if device.type == "cuda" else None
        self.id = next(x for x in itertools.count() if x not in exchanges)
        exchanges[self.id] = self

    @property
    def num_hosts(self) -> int:
        return self.groups.hosts.size if self.groups.hosts else 1

    @property
    def peers(self) -> Peers:
        """The replicas on this host."""
        replicas = self.groups.replicas
        size = replicas.size // self.num_hosts
        return Peers(replicas, first=replicas.index // size * size, size=size)

    @property
    def buffer_bytes(self) -> int:
        """What it takes on the GPU once it has connected, outside torch's allocator."""
        return self._layout().num_bytes if self.uses_peer_memory and self.peers.size > 1 else 0

    def dispatch(self, tokens: RoutedTokens, num_local_experts: int, half: int) -> "Dispatched":
        """Every replica's tokens, with local expert ids. `half` is as in `AllToAll`."""
        if self.groups.hosts:
            tokens = _all_gather(tokens, self.groups.hosts)
        experts = self._peer_experts(num_local_experts)
        if self.peers.size == 1:
            ids = local_ids(tokens.topk_ids, experts.first, experts.num_local)
            received = tokens._replace(topk_ids=ids)
        else:
            self._all_to_all = self._all_to_all or self._connect()
            received = self._all_to_all.dispatch(tokens, experts, half)
        return Dispatched(received, tokens.topk_ids, experts, half)

    def combine(self, results: Tensor, dispatched: "Dispatched") -> Tensor:
        """Sum all replicas' results for this replica's tokens."""
        received, topk_ids, experts, half = dispatched
        if self._all_to_all:
            results = self._all_to_all.combine(results, received.topk_ids, topk_ids, experts, half)
        if self.groups.hosts:
            results = reduce_scatter_rows(results, self.groups.hosts.process_groups)
        return results

    def start(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """Run a dispatch or a combine beside the current stream, as `SideStream.start` does.

        One that goes through the host cannot overlap anything, and runs at once.
        """
        hosts = self.groups.hosts
        stays_on_device = (self.uses_peer_memory or self.peers.size == 1) and (
            hosts is None or hosts.process_groups.nccl
        )
        if self._side_stream and stays_on_device:
            return self._side_stream.start(work)
        return partial(lambda result: result, work())

    @contextlib.contextmanager
    def splitting_layers(self) -> Iterator[None]:
        """Inside it, each `moe_compute` splits its own tokens in two, and overlaps the halves."""
        self.splits_layers = True
        try:
            yield
        finally:
            self.splits_layers = False

    def abort(self) -> None:
        """From any thread: kernels stop waiting for peers, and give garbage, until `disconnect`."""
        self._aborted.numpy()[0] = 1

    def disconnect(self) -> None:
        """Free the buffers, before the groups change. Graphs that were captured are then void."""
        if self._all_to_all:
            self._all_to_all.close()
            self._all_to_all = None
        self._aborted.numpy()[0] = 0

    def close(self) -> None:
        del exchanges[self.id]
        self.disconnect()

    def _connect(self) -> AllToAll:
        if not self.uses_peer_memory:
            return ReferenceAllToAll(self.peers)
        # These need Triton.
        from stepgraph.kernels.moe.all_to_all import PeerAllToAll
        from stepgraph.kernels.peer_memory import PeerMemory

        layout = self._layout()
        memory = PeerMemory(
            self.peers, layout.num_bytes, self._device, self._timeout_seconds, self._aborted
        )
        return PeerAllToAll(memory, layout, self.peers.index)

    def _layout(self) -> BufferLayout:
        return BufferLayout(self.limits, self.groups.replicas.size)

    def _peer_experts(self, count: int) -> PeerExperts:
        """Experts are numbered through a replica's tensor shards, and then through replicas."""
        stride = self.groups.tensor_size * count
        first = self.peers.first * stride + self.groups.tensor_rank * count
        return PeerExperts(first, stride, count)


class Dispatched(NamedTuple):
    """What a dispatch brought, and what its combine must know."""

    received: RoutedTokens
    topk_ids: Tensor  # of the tokens that this rank dispatched inside its host
    experts: PeerExperts
    half: int


def _all_gather(tokens: RoutedTokens, group: CollectiveGroup) -> RoutedTokens:
    """The three tensors travel side by side, as one message of 32-bit words."""
    words = [tensor.view(torch.int32) for tensor in tokens]
    message = all_gather_rows(torch.cat(words, 1), group.process_groups)
    x, topk_ids, topk_weights = message.split([part.shape[1] for part in words], 1)
    return RoutedTokens(
        x=x.contiguous().view(tokens.x.dtype),
        topk_ids=topk_ids.contiguous().view(tokens.topk_ids.dtype),
        topk_weights=topk_weights.contiguous().view(tokens.topk_weights.dtype),
    )
