"""Batch invariance by its definition: every token is computed alone. It is slow."""

from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.kernels.attention import paged_reference as attention
from stepgraph.kernels.batch import Batch, Scoring
from stepgraph.kernels.linear import lora_reference as adapters
from stepgraph.kernels.linear import projection_reference as projection
from stepgraph.kernels.linear.projection_reference import Norm, Projection


def project(x: Tensor, norm: Norm | None, layer: Projection) -> Tensor:
    return torch.cat([projection.project(row, norm, layer) for row in _alone(x)])


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    pairs = zip(_alone(x), _alone(residual), strict=True)
    results = [projection.add_and_project(row, into, old, norm, onward) for row, old in pairs]
    return torch.cat([stream for stream, _ in results]), torch.cat([y for _, y in results])


def adapt(x: Tensor, y: Tensor, layer: adapters.Adapters, output: Tensor) -> None:
    for token, row in enumerate(_alone(x)):
        here = slice(token, token + 1)
        adapters.adapt(row, y[here], layer._replace(owners=layer.owners[here]), output[here])


def store_and_attend(
    query: Tensor, key: Tensor, value: Tensor, rotation: attention.Rotation, cache: Tensor,
    batch: Batch, scoring: Scoring,
) -> Tensor:  # fmt: skip
    query, key = attention.apply_rotation(query, key, rotation, batch.positions)
    attention.write_cache(key, value, cache, batch)
    output = query.new_zeros(query.shape)
    for token, (slot, position) in enumerate(zip(batch.owners, batch.positions, strict=True)):
        if slot >= 0:
            alone = replace(batch, rows=batch.rows.new_tensor([[slot, 0, 1, position + 1]]))
            output[token] = attention.attend(query[token, None], cache, alone, scoring)[0]
    return output


def _alone(x: Tensor) -> list[Tensor]:
    """Copies, because even its alignment can change how a row is summed."""
    return [row.clone() for row in x.split(1)]
