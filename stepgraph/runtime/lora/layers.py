"""The LoRA variant of a model: a second module tree over the same weights, with LoRA layers."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stepgraph.kernels.linear.lora_ops import AdaptCall
from stepgraph.kernels.linear.lora_reference import Adapters
from stepgraph.kernels.op_arguments import pack
from stepgraph.kernels.platforms import find_platform
from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.linear import Linear


@dataclass(frozen=True)
class LoRABuffers:
    """The size of the layers' adapter slots, and the tensors that map tokens to adapters."""

    max_loras: int  # the number of adapter slots
    max_rank: int
    adapter_slots: Tensor  # [request slots] each request's adapter slot, or -1 for none
    token_slots: Tensor  # [max tokens] each token's request slot
    sample_slots: Tensor  # [max samples] each logits row's request slot, for the LM head
    platform: str


class LoRALayer(nn.Module):
    """Owns the LoRA matrices of one base layer, stacked by adapter slot.

    A base layer that merges several of the checkpoint's, such as QKV, has a part for each.
    """

    lora_a: Tensor  # [adapter slots, parts, max rank, inputs]
    lora_b: Tensor  # [adapter slots, outputs, max rank]
    ranks: Tensor  # [adapter slots, parts] 0 where the adapter leaves the part alone

    def __init__(
        self,
        num_inputs: int,
        part_sizes: list[int],
        buffers: LoRABuffers,
        request_slots: Tensor,
        like: Tensor,
    ) -> None:
        """`request_slots` has one for each input row. `like` gives the dtype and the device."""
        super().__init__()
        self.part_sizes = part_sizes
        self.platform = buffers.platform
        self.request_slots = request_slots
        self.adapter_slots = buffers.adapter_slots
        num_parts = len(part_sizes)
        tensors = {
            "lora_a": like.new_zeros((buffers.max_loras, num_parts, buffers.max_rank, num_inputs)),
            "lora_b": like.new_zeros((buffers.max_loras, sum(part_sizes), buffers.max_rank)),
            "ranks": request_slots.new_zeros((buffers.max_loras, num_parts)),
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """The base layer's output `y`, plus `B @ A @ x` with each token's own adapter."""
        call = AdaptCall(x, y, self._adapters(), self.platform)
        return torch.ops.stepgraph.adapt(*pack(call))

    def add_into(self, x: Tensor, y: Tensor) -> None:
        """`forward` in place, for the LM head, which runs outside the compiled model."""
        find_platform(self.platform).adapt(x, y, self._adapters(), y)

    def _adapters(self) -> Adapters:
        return Adapters(
            down=self.lora_a,
            up=self.lora_b,
            ranks=self.ranks,
            owners=self.request_slots,
            chosen=self.adapter_slots,
            sizes=self.part_sizes,
        )


class LoRATarget(NamedTuple):
    """Where an adapter's matrices for one of the checkpoint's layers go."""

    layer: LoRALayer
    part: int
    rows: slice  # of `lora_b`
    is_embedding: bool = False
    output_scale: float = 1.0  # an embedding's `embed_scale`, which applies to the LoRA term too

    def load(self, adapter_slot: int, lora_a: Tensor, lora_b: Tensor) -> None:
        rank = len(lora_a)
        is_async = self.layer.lora_a.is_cuda  # the matrices are pinned, so no step is waited for
        self.layer.lora_a[adapter_slot, self.part, :rank].copy_(lora_a, non_blocking=is_async)
        self.layer.lora_b[adapter_slot, self.rows, :rank].copy_(lora_b, non_blocking=is_async)
        self.layer.ranks[adapter_slot, self.part].fill_(rank)


def make_lora_variant(
    model: Backbone, buffers: LoRABuffers
) -> tuple[Backbone, dict[str, LoRATarget]]:
    """The model's LoRA variant, and its targets by layer name.

    `model` stays as it is, so that steps without an adapter pay nothing.
    """
    # Tensors that are in deepcopy's memo are shared, not copied.
    variant = copy.deepcopy(model, {id(tensor): tensor for tensor in _all_tensors(model)})
    like = model.example_hidden_state()
    targets: dict[str, LoRATarget] = {}
    for path, module in list(variant.named_modules()):
        if not getattr(module, "supports_lora", True):
            continue
        is_lm_head = module is variant.get_lm_head()
        request_slots = buffers.sample_slots if is_lm_head else buffers.token_slots
        if isinstance(module, Linear):
            parts = list(module.weight_parts(path))
            part_sizes = [part.num_rows for part in parts]
            layer = LoRALayer(module.shape[1], part_sizes, buffers, request_slots, like)
            module.adapter = layer
            for index, part in enumerate(parts):
                targets[part.name] = LoRATarget(layer, index, part.rows)
        elif isinstance(module, Embedding | nn.Embedding):
            num_embeddings, embedding_dim = module.weight.shape
            layer = LoRALayer(num_embeddings, [embedding_dim], buffers, request_slots, like)
            module.adapter = layer
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(_add_embedding_lora, prepend=True)
            targets[path] = LoRATarget(
                layer,
                part=0,
                rows=slice(0, embedding_dim),
                is_embedding=True,
                output_scale=float(getattr(module, "embed_scale", 1)),
            )
    return variant, targets


def _add_embedding_lora(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A forward hook for `nn.Embedding`, which does not call `adapter` itself."""
    token_ids = arguments[0].flatten()
    adapted = module.adapter(token_ids, output.flatten(0, -2))  # type: ignore[operator]
    return adapted.view(output.shape)


def _all_tensors(model: nn.Module) -> Iterator[Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor):
                yield value
