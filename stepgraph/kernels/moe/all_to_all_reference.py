"""The reference for the experts' all-to-all, on `all_to_all_single` with uneven splits.

The host must know how many rows go to each peer, so it stays out of CUDA graphs.
"""

import torch
from torch import Tensor

from stepgraph.kernels.collectives import Peers, all_to_all_rows
from stepgraph.kernels.eager import outside_graphs
from stepgraph.kernels.moe.routed_tokens import PeerExperts, RoutedTokens, local_ids


class ReferenceAllToAll:
    """See `AllToAll`. It keeps nothing between calls."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def dispatch(self, tokens: RoutedTokens, experts: PeerExperts, half: int) -> RoutedTokens:
        return RoutedTokens(*outside_graphs(self._dispatch)(*tokens, experts))

    def combine(
        self,
        results: Tensor,
        received_ids: Tensor,
        topk_ids: Tensor,
        experts: PeerExperts,
        half: int,
    ) -> Tensor:
        return outside_graphs(self._combine)(results, received_ids, topk_ids, experts)

    def close(self) -> None:
        pass

    def _dispatch(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: PeerExperts
    ) -> tuple[Tensor, Tensor, Tensor]:
        num_peers = self._peers.size
        ids = self._ids_by_peer(topk_ids, experts)
        weights = topk_weights.view(torch.int32).expand(num_peers, -1, -1)
        counts = [len(x)] * num_peers
        routing = torch.cat([ids, weights], 2).flatten(0, 1)
        routing = all_to_all_rows(routing, counts, counts, self._peers)
        received_ids, received_weights = (part.contiguous() for part in routing.chunk(2, 1))

        rows = x.expand(num_peers, -1, -1)
        received = self._send(rows, self._has_expert(ids), self._has_expert(received_ids))
        return received.flatten(0, 1), received_ids, received_weights.view(torch.float32)

    def _combine(
        self, results: Tensor, received_ids: Tensor, topk_ids: Tensor, experts: PeerExperts
    ) -> Tensor:
        was_sent = self._has_expert(self._ids_by_peer(topk_ids, experts))
        rows = results.unflatten(0, was_sent.shape)
        returned = self._send(rows, self._has_expert(received_ids), was_sent)
        return returned.float().sum(0).to(results.dtype)

    def _ids_by_peer(self, topk_ids: Tensor, experts: PeerExperts) -> Tensor:
        """[peers, num_tokens, top_k] each peer's local ids."""
        firsts = [experts.first + peer * experts.stride for peer in range(self._peers.size)]
        return torch.stack([local_ids(topk_ids, first, experts.num_local) for first in firsts])

    def _has_expert(self, ids: Tensor) -> Tensor:
        """[peers, num_tokens]"""
        return (ids >= 0).any(-1).view(self._peers.size, -1)

    def _send(self, rows: Tensor, is_sent: Tensor, is_received: Tensor) -> Tensor:
        """`rows` and the result are [peers, num_tokens, hidden_size]. What is not sent is zero."""
        received = rows.new_zeros(rows.shape)
        received[is_received] = all_to_all_rows(
            rows[is_sent], is_sent.sum(1).tolist(), is_received.sum(1).tolist(), self._peers
        )
        return received
