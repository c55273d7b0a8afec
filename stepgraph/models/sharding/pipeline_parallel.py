"""Pipeline parallelism: a stage runs the model's own forward, with other stages' layers empty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepgraph.kernels import collectives  # noqa: F401  (defines the operations)
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.attention import CachedLayer, SharedKVAttention
from stepgraph.models.layers.basic import Embedding
from stepgraph.models.layers.recurrent import RecurrentLayer


class PipelineBuffers(NamedTuple):
    """Hold the residual stream on its way between stages."""

    recv_buffer: Tensor | None  # [max tokens, hidden size], or None on the first stage
    send_buffer: Tensor | None  # [max tokens, hidden size], or None on the last stage


class _MissingLayer(nn.Module):
    """Replaces a decoder layer that another stage holds, as vLLM's `PPMissingLayer` does.

    The one just before this stage's layers receives the residual stream, and the one just after
    them sends it. The others pass their input through.
    """

    def __init__(
        self, layer: nn.Module, recv_buffer: Tensor | None, send_buffer: Tensor | None
    ) -> None:
        super().__init__()
        # The model's loop over its layers may read their plain attributes, such as a layer type.
        for name, value in vars(layer).items():
            if isinstance(value, str | int | float):
                vars(self)[name] = value
        self.recv_buffer = recv_buffer
        self.send_buffer = send_buffer

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.send_buffer is not None:
            torch.ops.stepgraph.send_to_next_stage(x, self.send_buffer)
        if self.recv_buffer is not None:
            return torch.ops.stepgraph.recv_from_previous_stage(x, self.recv_buffer)
        return x


class _MissingEmbedding(Embedding):
    """Replaces a token embedding or LM head that this stage does not need. It returns zeros."""

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        super().__init__(*like.shape)
        del self.weight
        row = torch.zeros((1, like.shape[1]), dtype=dtype, device="cpu")
        self.register_buffer("weight", row, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.new_zeros((ids.shape[0], self.weight.shape[1]))


def keep_stage(
    model: CausalLM, stage: int, stages: int, vocab_size: int, like: Tensor
) -> PipelineBuffers:
    """Remove from `model` what the other pipeline stages hold.

    `stages` is their total number. `like` has the buffers' shape and device, and the model's dtype.
    """
    path, layers = _find_decoder_layers(model)
    if layers is None or len(layers) < stages:
        found = f"{len(layers)} layers" if layers else "no nn.ModuleList of its layers"
        raise ValueError(f"it has {found}, too few for {stages} stages")
    start, end = _layer_range(stage, stages, len(layers))
    _check_shared_kv(layers, stages)
    is_first = stage == 0
    is_last = stage == stages - 1
    dtype = torch.float32 if getattr(model, "residual_in_fp32", False) else like.dtype
    buffers = PipelineBuffers(
        recv_buffer=None if is_first else torch.zeros_like(like, dtype=dtype),
        send_buffer=None if is_last else torch.zeros_like(like, dtype=dtype),
    )
    for index in range(len(layers)):
        if start <= index < end:
            continue
        layers[index] = _MissingLayer(
            layers[index],
            recv_buffer=buffers.recv_buffer if index == start - 1 else None,
            send_buffer=buffers.send_buffer if index == end else None,
        )
        model.shard.absent.add(f"{path}.{index}")

    for name, weight in _unused_vocabulary_weights(model, vocab_size, is_first, is_last).items():
        model.set_submodule(name, _MissingEmbedding(weight, like.dtype))
        model.shard.absent.add(name)
    return buffers


def _find_decoder_layers(model: CausalLM) -> tuple[str, nn.ModuleList | None]:
    """The first `nn.ModuleList` whose members all contain attention, and its path.

    A list with any recurrent layer counts too, since a hybrid's layer may be only an MLP.
    """
    for path, module in model.named_modules():
        if not isinstance(module, nn.ModuleList):
            continue
        all_attend = all(_contains(x, CachedLayer, SharedKVAttention) for x in module)
        if all_attend or _contains(module, RecurrentLayer):
            return path, module
    return "", None


def _contains(layer: nn.Module, *kinds: type[nn.Module]) -> bool:
    return any(isinstance(module, kinds) for module in layer.modules())


def _layer_range(stage: int, stages: int, num_layers: int) -> tuple[int, int]:
    return stage * num_layers // stages, (stage + 1) * num_layers // stages


def _check_shared_kv(layers: nn.ModuleList, stages: int) -> None:
    """Every rank checks every stage, so that all refuse alike."""
    for stage in range(stages):
        start, end = _layer_range(stage, stages, len(layers))
        modules = set(layers[start:end].modules())
        if any(isinstance(x, SharedKVAttention) and x.source not in modules for x in modules):
            raise ValueError(f"a layer of stage {stage} reads the KV cache of an earlier stage")


def _unused_vocabulary_weights(
    model: CausalLM, vocab_size: int, is_first: bool, is_last: bool
) -> dict[str, Tensor]:
    """By module name. Only the first stage embeds tokens, and only the last computes logits."""
    head_weight = model.lm_head.weight
    unused: dict[str, Tensor] = {}
    if not (is_first or model.embeds_in_every_stage):
        for name, module in model.named_modules():
            if isinstance(module, Embedding) and module.num_embeddings == vocab_size:
                needed_by_tied_head = is_last and module.weight is head_weight
                if not needed_by_tied_head:
                    unused[name] = module.weight
    if not is_last:
        unused["lm_head"] = head_weight
    return unused
