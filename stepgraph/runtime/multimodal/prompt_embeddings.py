"""Prompts that come as embeddings. Their token ids are zeros, which the model never reads."""

import hashlib

import torch

from stepgraph.config import checks
from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.request import EmbeddingRange, Request


class PromptEmbeddings(Feature):
    """Validates and copies a request's `prompt_embeds`, and hashes them for the prefix cache."""

    def __init__(self, buffer: InputEmbeddings, block_size: int) -> None:
        self._hidden_size = buffer.hidden_size
        self._dtype = buffer.embeddings.dtype
        self._block_size = block_size

    def check(self, request: Request) -> None:
        given = request.prompt_embeds
        if given is None:
            return
        if not isinstance(given, torch.Tensor) or not given.is_floating_point() or given.is_meta:
            checks.refuse("prompt_embeds", "a torch tensor of floats", given)
        if given.shape[-1] != self._hidden_size:
            raise ValueError(
                f"prompt_embeds has rows of {given.shape[-1]}, and the model of {self._hidden_size}"
            )
        if request.sampling_params and request.sampling_params.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs needs token ids, and prompt_embeds has none")

        embeddings = given.detach().reshape(-1, self._hidden_size)
        embeddings = embeddings.to("cpu", self._dtype, copy=True).contiguous()
        if not embeddings.isfinite().all():
            raise ValueError(f"prompt_embeds holds NaN, or values too large for {self._dtype}")
        request.prompt_embeds = embeddings
        request.input_embeddings.append(
            EmbeddingRange(0, len(embeddings), lambda begin, end: embeddings[begin:end])
        )
        if request.salt is not None:
            blocks = embeddings.view(torch.uint8).split(self._block_size)
            request.block_extra_keys = [hashlib.sha256(x.numpy().data).digest() for x in blocks]
