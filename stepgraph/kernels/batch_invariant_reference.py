"""The reference for batch invariance: every token is computed alone. It is slow."""

from dataclasses import replace

import torch
from torch import Tensor

from stepgraph.kernels.attention import paged_reference
from stepgraph.kernels.batch import Batch, ScoreParams
from stepgraph.kernels.linear import lora_reference, projection_reference
from stepgraph.kernels.linear.projection_reference import Norm, Projection


def project(x: Tensor, norm: Norm | None, projection: Projection) -> Tensor:
    outputs = [projection_reference.project(row, norm, projection) for row in _single_tokens(x)]
    return torch.cat(outputs)


def add_and_project(
    x: Tensor, into: Projection, residual: Tensor, norm: Norm, onward: Projection | None
) -> tuple[Tensor, Tensor]:
    new_residuals = []
    outputs = []
    for row, residual_row in zip(_single_tokens(x), _single_tokens(residual), strict=True):
        new_residual, y = projection_reference.add_and_project(
            row, into, residual_row, norm, onward
        )
        new_residuals.append(new_residual)
        outputs.append(y)
    return torch.cat(new_residuals), torch.cat(outputs)


def adapt(x: Tensor, y: Tensor, adapters: lora_reference.Adapters, output: Tensor) -> None:
    for token, row in enumerate(_single_tokens(x)):
        this_token = slice(token, token + 1)
        token_adapters = adapters._replace(owners=adapters.owners[this_token])
        lora_reference.adapt(row, y[this_token], token_adapters, output[this_token])


def store_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: paged_reference.RopeParams,
    cache: Tensor,
    batch: Batch,
    scoring: ScoreParams,
) -> Tensor:
    query, key = paged_reference.apply_qk_norm_and_rope(query, key, rotation, batch.positions)
    paged_reference.write_cache(key, value, cache, batch)
    return attend(query, cache, batch, scoring)


def attend(query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams) -> Tensor:
    return attend_with_sinks(query, cache, batch, scoring, None)


def attend_with_sinks(
    query: Tensor, cache: Tensor, batch: Batch, scoring: ScoreParams, sinks: Tensor | None
) -> Tensor:
    output = query.new_zeros(query.shape)
    for token, (slot, position) in enumerate(zip(batch.owners, batch.positions, strict=True)):
        if slot < 0:  # padding
            continue
        # A decode of this token alone: (request slot, first token, query length, context length).
        rows = batch.rows.new_tensor([[slot, 0, 1, position + 1]])
        alone = replace(batch, rows=rows)
        heads = query[token, None]
        output[token] = paged_reference.attend_with_sinks(heads, cache, alone, scoring, sinks)[0]
    return output


def _single_tokens(x: Tensor) -> list[Tensor]:
    """A copy of each row, because even a row's alignment can change the order of a sum."""
    return [row.clone() for row in x.split(1)]
