"""Prompts that come as embeddings. Their token ids are zeros, which the model never reads."""

import hashlib

import torch

from stepgraph.config import checks
from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import EmbeddingRange, Request


class PromptEmbeddings(Feature):
    def __init__(self, given: InputEmbeddings, block_size: int) -> None:
        self._given, self._block_size = given, block_size

    def check(self, request: Request) -> None:
        if (rows := request.embeddings) is None:
            return
        if not isinstance(rows, torch.Tensor) or not rows.is_floating_point() or rows.is_meta:
            checks.refuse("prompt_embeds", "a torch tensor of floats", rows)
        if rows.shape[-1] != (size := self._given.rows.shape[1]):
            raise ValueError(f"prompt_embeds has rows of {rows.shape[-1]}, and the model of {size}")
        if request.params.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs needs token ids, and prompt_embeds has none")
        rows = rows.detach().reshape(-1, size).to("cpu", self._given.rows.dtype, copy=True)
        if not rows.isfinite().all():
            raise ValueError(f"prompt_embeds holds NaN, or values too large for {rows.dtype}")
        request.embeddings = own = rows = rows.contiguous()
        request.input_embeddings.append(
            EmbeddingRange(0, len(own), lambda begin, end: own[begin:end])
        )
        if request.salt is not None:
            blocks = rows.view(torch.uint8).split(self._block_size)
            request.block_contents = [hashlib.sha256(x.numpy().data).digest() for x in blocks]
