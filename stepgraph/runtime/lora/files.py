"""Reading a LoRA adapter that PEFT saved. One that would not give PEFT's results is refused."""

import collections
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stepgraph.models.backbone import Backbone
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.weight_files import read_weights
from stepgraph.models.loading.weights import weight_targets
from stepgraph.models.sharding.layer_shard import INPUT_AXIS, LayerShard
from stepgraph.runtime.lora.layers import LoRATarget
from stepgraph.runtime.lora.peft_config import CONFIG_FILE, PeftConfig
from stepgraph.runtime.runner.transfer import pinned

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LORA_MATRIX_NAME = re.compile(
    r"(?P<path>.+)\.lora_(?P<embedding>embedding_)?(?P<matrix>[AB])(?:\.default)?(?:\.weight)?"
)
_ROWS_PER_COMPARISON = 4096


@dataclass(frozen=True, eq=False)
class Adapter:
    """One LoRA adapter in host memory, sharded for this rank."""

    digest: bytes
    """Of the unsharded adapter, so it is the same on every rank."""
    matrices: dict[str, tuple[Tensor, Tensor]]
    """By target name: A [rank, inputs] and B [outputs, rank]. All scaling is folded into B."""
    copies_base_weights: bool
    """Its file also holds weights of the base model, which were equal when it was read."""


@dataclass(frozen=True, order=True)
class _StoredLayer:
    """A layer that the adapter's file has matrices for."""

    path: str
    """The file's name for it."""
    is_embedding: bool


def adapter_files(checkpoint: Checkpoint) -> tuple[Path, Path]:
    """The config file and the weights file."""
    advice = "pass the folder or hub name of a PEFT adapter"
    config_file = checkpoint.find(CONFIG_FILE)
    if config_file is None:
        raise ValueError(f"no {CONFIG_FILE} is there; {advice}")
    for filename in _WEIGHT_FILES:
        if weights_file := checkpoint.find(filename):
            return config_file, weights_file
    raise ValueError(f"no {' or '.join(_WEIGHT_FILES)} is there; {advice}")


class AdapterReader:
    """Reads adapters for one base model, and checks them against its layers and weights."""

    def __init__(self, model: Backbone, targets: Mapping[str, LoRATarget]) -> None:
        self._model = model
        self._targets = targets

    def read(self, config_file: Path, weights_file: Path) -> Adapter:
        options = Checkpoint(str(config_file.parent)).read_json(config_file.name)
        config = PeftConfig(options or {})
        stored, copies_base_weights = self._read_matrices(weights_file)

        model_names = {}
        for layer in sorted(stored):
            # A layer without a name in the model never runs here: a vision tower, say.
            if weight_name := self._model.find_weight_name(f"{layer.path}.weight"):
                model_names[layer] = weight_name.removesuffix(".weight")
        if not model_names:
            raise ValueError(f"{weights_file.name} holds no LoRA matrix for this model")

        matrices = {}
        digest = hashlib.sha256()
        shard = self._model.shard
        for layer, name in model_names.items():
            pair = stored[layer]
            if len(pair) < 2:
                raise ValueError(f"{layer.path} has only lora_{next(iter(pair))}")
            lora_a = pair["A"]
            lora_b = pair["B"]
            config.require_targeted(layer.path)

            # The digest is part of stored KV connector keys, so it uses the file's name, not ours.
            alpha = config.alpha(layer.path)
            digest.update(repr((layer.path, list(lora_a.shape), alpha, config.use_rslora)).encode())
            for matrix in (lora_a, lora_b):
                digest.update(matrix.float().flatten().numpy().data)

            if layer_shard := shard.layer_shards.get(name):
                lora_a, lora_b = _shard_matrices(layer_shard, layer.is_embedding, lora_a, lora_b)
            if shard.holds(name):
                target = self._targets.get(name)
                matrices[name] = _check_and_scale(layer, target, lora_a, lora_b, config)
        if matrices:
            device = self._targets[next(iter(matrices))].layer.lora_a.device
            # One call pins all matrices, and returns them in the same order.
            copies = iter(pinned([x for pair in matrices.values() for x in pair], device))
            matrices = {name: (next(copies), next(copies)) for name in matrices}
        return Adapter(digest.digest(), matrices, copies_base_weights)

    def _read_matrices(self, file: Path) -> tuple[dict[_StoredLayer, dict[str, Tensor]], bool]:
        """Each layer's matrices under "A" and "B", and whether the file also has base weights."""
        stored: dict[_StoredLayer, dict[str, Tensor]] = collections.defaultdict(dict)
        copies_base_weights = False
        for stored_name, tensor in read_weights(file):
            name = stored_name.removeprefix("base_model.model.")
            if match := _LORA_MATRIX_NAME.fullmatch(name):
                layer = _StoredLayer(match["path"], is_embedding=bool(match["embedding"]))
                stored[layer][match["matrix"]] = tensor
            else:
                self._require_equal_to_base(name.replace(".base_layer.", "."), tensor)
                copies_base_weights = True
        return stored, copies_base_weights

    def _require_equal_to_base(self, name: str, tensor: Tensor) -> None:
        """PEFT saves a copy of an embedding or head that it adapts. A changed one is refused."""
        model_name = self._model.find_weight_name(name)
        if model_name is None or not self._model.shard.holds(model_name):
            return
        base = dict(weight_targets(self._model)).get(model_name)
        tensor = self._model.shard.take(model_name, tensor)
        if base is None or base.shape != tensor.shape or not _equal_up_to_dtype(base, tensor):
            raise ValueError(
                f"it brings its own {name} (modules_to_save, a bias or added tokens), which "
                "differs from the model's; merge it into the base model"
            )


def _check_and_scale(
    stored: _StoredLayer,
    target: LoRATarget | None,
    lora_a: Tensor,
    lora_b: Tensor,
    config: PeftConfig,
) -> tuple[Tensor, Tensor]:
    """A and B in the model's dtype, with the adapter's scaling folded into B."""
    path = stored.path
    if target is None or target.is_embedding != stored.is_embedding:
        raise ValueError(
            f"it adapts {path}, and this model has no such layer, or none that takes an "
            "adapter: experts, routers, vision towers, convolutions, kv_b_proj, o_a_proj and "
            "dt_proj do not"
        )
    *_, max_rank, num_inputs = target.layer.lora_a.shape
    num_outputs = target.rows.stop - target.rows.start
    rank = lora_a.numel() // num_inputs
    if not rank or lora_a.shape != (rank, num_inputs) or lora_b.shape != (num_outputs, rank):
        raise ValueError(
            f"{path} has matrices {list(lora_a.shape)} and {list(lora_b.shape)}, and the layer has "
            f"{num_inputs} inputs and {num_outputs} outputs; is it for another base model?"
        )
    if rank > max_rank:
        raise ValueError(f"{path} has rank {rank}, and max_lora_rank is {max_rank}; raise that")
    scale = config.alpha(path) / (math.sqrt(rank) if config.use_rslora else rank)
    dtype = target.layer.lora_a.dtype
    lora_a = lora_a.to(dtype, copy=True)
    lora_b = (lora_b.float() * (scale * target.output_scale)).to(dtype)
    if not (lora_a.isfinite().all() and lora_b.isfinite().all()):
        raise ValueError(f"{path} holds NaN, or values too large for {dtype}")
    return lora_a.contiguous(), lora_b.contiguous()


def _shard_matrices(
    layer_shard: LayerShard, is_embedding: bool, lora_a: Tensor, lora_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Slice A for a row-parallel layer or an embedding, and B for a column-parallel layer."""
    shards_a = is_embedding or layer_shard.axis == INPUT_AXIS
    if lora_a.ndim == 2 and lora_b.ndim == 2:
        if shards_a and lora_a.shape[1] == layer_shard.full_size:
            return layer_shard.slice_along(lora_a, 1), lora_b
        if not shards_a and lora_b.shape[0] == layer_shard.full_size:
            return lora_a, layer_shard.slice_along(lora_b, 0)
    raise ValueError("its matrices do not fit their layers; is it for another base model?")


def _equal_up_to_dtype(base: Tensor, stored: Tensor) -> bool:
    """Whether either, rounded to the other's dtype, equals it. Chunks bound the memory needed."""
    if base.is_meta:  # `RequestChecker` has no weights to compare
        return True
    chunks = zip(base.split(_ROWS_PER_COMPARISON), stored.split(_ROWS_PER_COMPARISON), strict=True)
    return all(
        torch.equal(ours, theirs.to(ours))
        or torch.equal(ours.to(theirs.dtype), theirs.to(ours.device))
        for ours, theirs in chunks
    )
