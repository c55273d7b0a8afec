"""The experts' all-to-all inside a host, as kernels that store into their peers' memory.

Each rank has an inbox with a fixed row for every token of every peer, so none is ever dropped, and
a CUDA graph can hold the kernels. Only the rows of tokens that have an expert there are written.
Results go back the same way, into a second buffer.

One barrier after each send is enough. A rank fills an inbox again only after the combine's
barrier, which its peers reach when they have read theirs, and likewise for the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepgraph.kernels.host_math import cdiv, next_power_of_2
from stepgraph.kernels.moe.exchange_buffers import BufferLayout
from stepgraph.kernels.moe.routed_tokens import PeerExperts, RoutedTokens
from stepgraph.kernels.peer_memory import PeerMemory, at_peer

_MAX_PROGRAMS = 128
"""A send waits for the link. One program on each SM leaves room for the other half's GEMMs."""
_MAX_BLOCK = 4096


class PeerAllToAll:
    """See `AllToAll`. Owns the peer memory that holds the buffers."""

    def __init__(self, memory: PeerMemory, layout: BufferLayout, index: int) -> None:
        """`index` is this rank's among the peers."""
        self._memory = memory
        self._layout = layout
        self._index = index
        self._num_peers = len(memory.offsets)

    def dispatch(self, tokens: RoutedTokens, experts: PeerExperts, half: int) -> RoutedTokens:
        num_tokens, hidden_size = tokens.x.shape
        top_k = tokens.topk_ids.shape[1]
        num_rows = self._num_peers * num_tokens
        inbox = self._layout.inbox(self._memory.data, tokens, num_rows, half)
        _send_tokens[(min(num_rows, _MAX_PROGRAMS),)](
            x_ptr=tokens.x,
            topk_ids_ptr=tokens.topk_ids,
            topk_weights_ptr=tokens.topk_weights,
            inbox_x_ptr=inbox.x,
            inbox_ids_ptr=inbox.topk_ids,
            inbox_weights_ptr=inbox.topk_weights,
            offsets_ptr=self._memory.offsets,
            num_tokens=num_tokens,
            index=self._index,
            num_peers=self._num_peers,
            first_expert=experts.first,
            expert_stride=experts.stride,
            NUM_LOCAL_EXPERTS=experts.num_local,
            TOP_K=top_k,
            PADDED_TOP_K=next_power_of_2(top_k),
            N=hidden_size,
            BLOCK_N=min(next_power_of_2(hidden_size), _MAX_BLOCK),
        )
        self._memory.barrier()
        return inbox

    def combine(
        self,
        results: Tensor,
        received_ids: Tensor,
        topk_ids: Tensor,
        experts: PeerExperts,
        half: int,
    ) -> Tensor:
        num_rows, hidden_size = results.shape
        num_tokens, top_k = topk_ids.shape
        returned = self._layout.returned(self._memory.data, results, half)
        _send_results[(min(num_rows, _MAX_PROGRAMS),)](
            results_ptr=results.contiguous(),
            received_ids_ptr=received_ids,
            returned_ptr=returned,
            offsets_ptr=self._memory.offsets,
            num_tokens=num_tokens,
            index=self._index,
            num_peers=self._num_peers,
            TOP_K=top_k,
            PADDED_TOP_K=next_power_of_2(top_k),
            N=hidden_size,
            BLOCK_N=min(next_power_of_2(hidden_size), _MAX_BLOCK),
        )
        self._memory.barrier()

        output = torch.empty_like(returned[:num_tokens])
        block_n = 1024
        _sum_results[(num_tokens, cdiv(hidden_size, block_n))](
            returned_ptr=returned,
            topk_ids_ptr=topk_ids,
            out_ptr=output,
            num_peers=self._num_peers,
            first_expert=experts.first,
            expert_stride=experts.stride,
            NUM_LOCAL_EXPERTS=experts.num_local,
            TOP_K=top_k,
            PADDED_TOP_K=next_power_of_2(top_k),
            N=hidden_size,
            BLOCK_N=block_n,
        )
        return output

    def close(self) -> None:
        self._memory.close()


@triton.jit
def _load_ids(ptr: tl.tensor, TOP_K: tl.constexpr, PADDED_TOP_K: tl.constexpr) -> tl.tensor:
    offs_k = tl.arange(0, PADDED_TOP_K)
    return tl.load(ptr + offs_k, mask=offs_k < TOP_K, other=-1)


@triton.jit
def _local_ids(ids: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.where((ids >= first) & (ids < first + COUNT), ids - first, -1)


@triton.jit
def _copy_row(
    source_ptr: tl.tensor, target_ptr: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    for start in tl.static_range(0, N, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        tl.store(target_ptr + offs_n, tl.load(source_ptr + offs_n, offs_n < N), offs_n < N)


@triton.jit(do_not_specialize=["num_tokens", "index", "num_peers", "first_expert", "expert_stride"])
def _send_tokens(
    # This rank's tokens
    x_ptr: tl.tensor,  # [num_tokens, N]
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K] among all of the layer's experts
    topk_weights_ptr: tl.tensor,  # [num_tokens, TOP_K]
    # This rank's inbox. The same places in the peers' are written.
    inbox_x_ptr: tl.tensor,  # [num_peers, num_tokens, N]
    inbox_ids_ptr: tl.tensor,  # [num_peers, num_tokens, TOP_K] local ids
    inbox_weights_ptr: tl.tensor,  # [num_peers, num_tokens, TOP_K]
    offsets_ptr: tl.tensor,  # [num_peers] see `at_peer`
    # Scalars
    num_tokens: tl.tensor,
    index: tl.tensor,  # this rank's, among the peers
    num_peers: tl.tensor,
    first_expert: tl.tensor,  # see `PeerExperts`
    expert_stride: tl.tensor,
    # Constants
    NUM_LOCAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,  # rounded up to a power of two
    N: tl.constexpr,  # the hidden size
    BLOCK_N: tl.constexpr,
) -> None:
    """One program sends one token to one peer at a time: its routing, and its row if needed.

    The grid strides over all such pairs. Each rank starts with another peer, to spread the load.
    """
    offs_k = tl.arange(0, PADDED_TOP_K)
    mask_k = offs_k < TOP_K
    for item in range(tl.program_id(0), num_peers * num_tokens, tl.num_programs(0)):
        peer = (index + item // num_tokens) % num_peers
        token = (item % num_tokens).to(tl.int64)
        row = index * num_tokens + token
        ids = _load_ids(topk_ids_ptr + token * TOP_K, TOP_K, PADDED_TOP_K)
        ids = _local_ids(ids, first_expert + peer * expert_stride, NUM_LOCAL_EXPERTS)
        weights = tl.load(topk_weights_ptr + token * TOP_K + offs_k, mask_k)
        offs = row * TOP_K + offs_k
        tl.store(at_peer(inbox_ids_ptr, offsets_ptr, peer) + offs, ids, mask_k)
        tl.store(at_peer(inbox_weights_ptr, offsets_ptr, peer) + offs, weights, mask_k)
        if tl.max(ids) >= 0:
            target_ptr = at_peer(inbox_x_ptr, offsets_ptr, peer) + row * N
            _copy_row(x_ptr + token * N, target_ptr, N, BLOCK_N)


@triton.jit(do_not_specialize=["num_tokens", "index", "num_peers"])
def _send_results(
    # Pointers
    results_ptr: tl.tensor,  # [num_peers, num_tokens, N] for each peer's tokens
    received_ids_ptr: tl.tensor,  # [num_peers, num_tokens, TOP_K]
    returned_ptr: tl.tensor,  # [num_peers, num_tokens, N] written at the peers
    offsets_ptr: tl.tensor,  # [num_peers] see `at_peer`
    # Scalars
    num_tokens: tl.tensor,
    index: tl.tensor,
    num_peers: tl.tensor,
    # Constants
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program sends one token's result back at a time, if it came. The grid is as above."""
    for item in range(tl.program_id(0), num_peers * num_tokens, tl.num_programs(0)):
        peer = (index + item // num_tokens) % num_peers
        token = (item % num_tokens).to(tl.int64)
        row = peer * num_tokens + token
        if tl.max(_load_ids(received_ids_ptr + row * TOP_K, TOP_K, PADDED_TOP_K)) >= 0:
            target_ptr = at_peer(returned_ptr, offsets_ptr, peer) + (index * num_tokens + token) * N
            _copy_row(results_ptr + row * N, target_ptr, N, BLOCK_N)


@triton.jit(do_not_specialize=["num_peers", "first_expert", "expert_stride"])
def _sum_results(
    # Pointers
    returned_ptr: tl.tensor,  # [num_peers, num_tokens, N]; a row that was not sent is garbage
    topk_ids_ptr: tl.tensor,  # [num_tokens, TOP_K] among all of the layer's experts
    out_ptr: tl.tensor,  # [num_tokens, N]
    # Scalars
    num_peers: tl.tensor,
    first_expert: tl.tensor,
    expert_stride: tl.tensor,
    # Constants
    NUM_LOCAL_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program sums BLOCK_N features of one token's results. Grid: (tokens, tiles of N)."""
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    ids = _load_ids(topk_ids_ptr + token * TOP_K, TOP_K, PADDED_TOP_K)
    acc = tl.zeros((BLOCK_N,), tl.float32)
    for peer in range(num_peers):
        first = first_expert + peer * expert_stride
        was_sent = tl.max(_local_ids(ids, first, NUM_LOCAL_EXPERTS)) >= 0
        row_ptr = returned_ptr + (peer * tl.num_programs(0) + token) * N
        acc += tl.load(row_ptr + offs_n, was_sent & (offs_n < N), 0.0).to(tl.float32)
    tl.store(out_ptr + token * N + offs_n, acc, offs_n < N)
