"""Naming the tensors that a traced model reads, so that a new process can find them again."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from stepgraph import torch_private
from stepgraph.kernels.batch import Batch

_TOKEN_HINT = 256
"""The token count of the traced example. Inductor tunes its kernels for it."""


class Source(NamedTuple):
    """A tensor by its name or, with `dimension`, one of its sizes."""

    name: str
    dimension: int | None = None


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensors kept as plain attributes."""
    tensors = {}
    for path, module in model.named_modules(prefix="model"):
        for name, value in torch_private.own_tensors(module):
            tensors[f"{path}.{name}"] = value
    return tensors


def step_tensors(tokens: Tensor, batch: Batch) -> dict[str, Tensor]:
    """The tensors that one step passes to the model, by name."""
    fields = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}
    caches = {f"caches.{index}": cache for index, cache in enumerate(batch.caches)}
    tables = {f"block_tables.{index}": table for index, table in enumerate(batch.block_tables)}
    states = {f"states.{index}": state for index, state in enumerate(batch.states)}
    others = {f"token_inputs.{index}": x for index, x in enumerate(batch.token_inputs)}
    return {"tokens": tokens} | fields | caches | tables | states | others


def example_inputs(
    tokens: Tensor, batch: Batch, mark_dynamic: Callable[..., None] | None = None
) -> tuple[Tensor, Batch]:
    """Uninitialized inputs to trace with. `mark_dynamic` gets the dimensions that vary by step.

    Unrelated sizes get different values, so that Dynamo does not take them to be equal.
    """

    def like(tensor: Tensor, *leading: int) -> Tensor:
        """`tensor`, with its leading dimensions resized and made dynamic."""
        example = tensor.new_empty((*leading, *tensor.shape[len(leading) :]))
        if mark_dynamic:
            mark_dynamic(example, *range(len(leading)))
        return example

    return like(tokens, _TOKEN_HINT), dataclasses.replace(
        batch,
        positions=like(batch.positions, _TOKEN_HINT),
        owners=like(batch.owners, _TOKEN_HINT),
        hidden=None if batch.hidden is None else like(batch.hidden, _TOKEN_HINT),
        rows=like(batch.rows, 5),
        block_tables=tuple(like(table, 7, 11) for table in batch.block_tables),
        decode_work=like(batch.decode_work, 13),
        prefill_work=like(batch.prefill_work, 17),
        prefix_work=None if batch.prefix_work is None else like(batch.prefix_work, 19),
        prefix_rows=None if batch.prefix_rows is None else like(batch.prefix_rows, 23),
        encoder_lens=None if batch.encoder_lens is None else like(batch.encoder_lens, 43),
        caches=tuple(like(cache, 3) for cache in batch.caches),
        states=tuple(like(state, 29) for state in batch.states),
        state_rows=None if batch.state_rows is None else like(batch.state_rows, 31),
        state_chunks=None if batch.state_chunks is None else like(batch.state_chunks, 37),
        token_inputs=tuple(like(x, _TOKEN_HINT) for x in batch.token_inputs),
    )
