"""The reference for LoRA: add `B @ A @ x` to a token's result, with its own request's adapter."""

import itertools
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Adapters(NamedTuple):
    """One layer's LoRA weights for every adapter slot, and the adapter that each token uses.

    A merged layer, such as QKV, has a part for each layer of the checkpoint (vLLM's slices). Each
    part has its own A, B and rank. Entries past a rank hold stale values.
    """

    down: Tensor  # [adapter slots, num_parts, max_rank, in_features] LoRA A
    up: Tensor  # [adapter slots, out_features, max_rank] LoRA B
    ranks: Tensor  # [adapter slots, num_parts] 0 if the adapter does not target the part
    owners: Tensor  # [at least num_tokens] each token's request slot, or -1 for padding
    chosen: Tensor  # [request slots] each request's adapter slot, or -1 for none
    sizes: list[int]  # each part's output features

    @property
    def part_offsets(self) -> tuple[int, ...]:
        """The first output feature of each part, and then `out_features`."""
        return tuple(itertools.accumulate(self.sizes, initial=0))


def adapt(x: Tensor, y: Tensor, adapters: Adapters, output: Tensor) -> None:
    """Write the base layer's result `y` plus the LoRA update into `output`, which may be `y`.

    `x` is [num_tokens, in_features] or, for an embedding, [num_tokens] token ids.
    """
    token_slots = adapters.owners[: len(x)]
    adapter_slots = adapters.chosen[token_slots].masked_fill(token_slots < 0, -1)
    output.copy_(y)
    for slot in adapter_slots[adapter_slots >= 0].unique().tolist():
        (tokens,) = (adapter_slots == slot).nonzero(as_tuple=True)
        for part, (start, end) in enumerate(itertools.pairwise(adapters.part_offsets)):
            rank = int(adapters.ranks[slot, part])
            if rank == 0:
                continue
            lora_a = adapters.down[slot, part, :rank]
            lora_b = adapters.up[slot, start:end, :rank]
            shrunk = F.linear(x[tokens], lora_a) if x.ndim == 2 else lora_a.t()[x[tokens]]
            output[tokens, start:end] += F.linear(shrunk, lora_b)
