"""Pipeline parallelism: a stage runs the model's own forward, with other stages' layers empty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepgraph.kernels import collectives  # noqa: F401  (defines the operations)
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.layers.basic import Embedding


class PipelineBuffers(NamedTuple):
    """[max tokens, size] for the residual stream, where the stage has such a neighbour."""

    recv_buffer: Tensor | None
    send_buffer: Tensor | None


class _Elsewhere(nn.Module):
    """Those next to the stage's own layers are its doors."""

    def __init__(
        self, layer: nn.Module, recv_buffer: Tensor | None, send_buffer: Tensor | None
    ) -> None:
        super().__init__()
        # The loop over the layers may ask one for its kind.
        vars(self).update(
            {k: x for k, x in vars(layer).items() if isinstance(x, str | int | float)}
        )
        self.recv_buffer, self.send_buffer = recv_buffer, send_buffer

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.send_buffer is not None:
            torch.ops.stepgraph.send_to_next_stage(x, self.send_buffer)
        return (
            x
            if self.recv_buffer is None
            else torch.ops.stepgraph.recv_from_previous_stage(x, self.recv_buffer)
        )


class _Unused(Embedding):
    """For an embedding or a head whose result the stage has no use for."""

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        super().__init__(*like.shape)
        del self.weight
        line = torch.zeros((1, like.shape[1]), dtype=dtype, device="cpu")
        self.register_buffer("weight", line, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.new_zeros((ids.shape[0], self.weight.shape[1]))


def keep_stage(
    model: CausalLM, stage: int, stages: int, vocab_size: int, like: Tensor
) -> PipelineBuffers:
    """`like` has the pipeline_buffers' shape, type and device."""
    stacks = ((path, x) for path, x in model.named_modules() if isinstance(x, nn.ModuleList))
    path, layers = next(((path, x) for path, x in stacks if all(map(_attends, x))), ("", None))
    if layers is None or len(layers) < stages:
        count = f"{len(layers)} layers" if layers else "no nn.ModuleList of its layers"
        raise ValueError(f"it has {count}, too few for {stages} stages")
    first, end = (index * len(layers) // stages for index in (stage, stage + 1))
    is_first, is_last = stage == 0, stage == stages - 1
    pipeline_buffers = PipelineBuffers(
        *(None if edge else torch.zeros_like(like) for edge in (is_first, is_last))
    )
    for index in (*range(first), *range(end, len(layers))):
        recv_buffer, send_buffer = (
            pipeline_buffers.recv_buffer if index == first - 1 else None,
            pipeline_buffers.send_buffer if index == end else None,
        )
        layers[index] = _Elsewhere(layers[index], recv_buffer, send_buffer)
        model.shard.absent.add(f"{path}.{index}")

    head = model.lm_head.weight
    tables = [(name, x) for name, x in model.named_modules() if isinstance(x, Embedding)]
    unused = {name: x.weight for name, x in tables if x.entries == vocab_size and not is_first}
    unused = {name: x for name, x in unused.items() if not (is_last and x is head)}
    for name, weight in (unused if is_last else unused | {"lm_head": head}).items():
        model.set_submodule(name, _Unused(weight, like.dtype))
        model.shard.absent.add(name)
    return pipeline_buffers


def _attends(layer: nn.Module) -> bool:
    return any(isinstance(module, CachedLayer) for module in layer.modules())
