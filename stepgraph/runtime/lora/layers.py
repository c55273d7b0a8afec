"""A second module tree over the same weights, with slots for adapters on every layer."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.platforms import find_platform
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.linear import Linear


@dataclass(frozen=True)
class Slots:
    """How much room layers have for adapters, and where they see which one a token uses."""

    count: int
    rank: int
    chosen: Tensor  # [request slots]
    token_owners: Tensor
    logit_owners: Tensor
    platform: str


class LowRank(nn.Module):
    down: Tensor
    up: Tensor
    ranks: Tensor

    def __init__(
        self, inputs: int, sizes: list[int], slots: Slots, owners: Tensor, like: Tensor
    ) -> None:
        super().__init__()
        self.sizes, self.platform = sizes, slots.platform
        self.owners, self.chosen = owners, slots.chosen
        buffers = {
            "down": like.new_zeros((slots.count, len(sizes), slots.rank, inputs)),
            "up": like.new_zeros((slots.count, sum(sizes), slots.rank)),
            "ranks": owners.new_zeros((slots.count, len(sizes))),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        tensors = self.down, self.up, self.ranks, self.owners, self.chosen
        return torch.ops.stepgraph.adapt(x, y, *tensors, self.sizes, self.platform)

    def add_into(self, x: Tensor, y: Tensor) -> None:
        adapters = Adapters(self.down, self.up, self.ranks, self.owners, self.chosen, self.sizes)
        find_platform(self.platform).adapt(x, y, adapters, y)


class Target(NamedTuple):
    """One of a checkpoint's layers."""

    layer: LowRank
    part: int
    lines: slice
    looks_up: bool = False
    factor: float = 1.0  # of an embedding, which covers the adapter's term too

    def hold(self, slot: int, down: Tensor, up: Tensor) -> None:
        self.layer.down[slot, self.part, : len(down)] = down
        self.layer.up[slot, self.lines, : len(down)] = up
        self.layer.ranks[slot, self.part].fill_(len(down))


def with_adapters(model: CausalLM, slots: Slots) -> tuple[CausalLM, dict[str, Target]]:
    """`model` stays as it is, so that steps without an adapter pay nothing."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in _tensors(model)})
    like, targets = model.lm_head.weight, dict[str, Target]()
    for path, module in list(twin.named_modules()):
        owners = slots.logit_owners if module is twin.lm_head else slots.token_owners
        if not getattr(module, "adaptable", True):
            continue
        if isinstance(module, Linear):
            pieces = list(module.pieces(path))
            sizes = [piece.lines.stop - piece.lines.start for piece in pieces]
            module.adapter = layer = LowRank(module.shape[1], sizes, slots, owners, like)
            targets |= {x.name: Target(layer, part, x.lines) for part, x in enumerate(pieces)}
        elif isinstance(module, Embedding | nn.Embedding):
            entries, size = module.weight.shape
            module.adapter = layer = LowRank(entries, [size], slots, owners, like)
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(_adapt_embedding, prepend=True)
            factor = float(getattr(module, "embed_scale", 1))
            targets[path] = Target(layer, 0, slice(0, size), True, factor)
    return twin, targets


def _adapt_embedding(module: nn.Module, arguments: tuple[Tensor, ...], x: Tensor) -> Tensor:
    return module.adapter(arguments[0].flatten(), x.flatten(0, -2)).view(x.shape)  # type: ignore[operator]


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from (*model.parameters(), *model.buffers())
    for module in model.modules():
        yield from (x for x in vars(module).values() if isinstance(x, Tensor))
