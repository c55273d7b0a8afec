"""Reading an adapter that PEFT has saved. One that would not run as it does there is refused."""

import collections
import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.loading.checkpoint import Checkpoint, read_weights
from stepgraph.models.loading.weights import weight_targets
from stepgraph.models.sharding.shard import INPUTS, LayerShard
from stepgraph.runtime.lora.layers import Target
from stepgraph.runtime.lora.peft_config import CONFIG_FILE, PeftConfig

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MATRIX = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes
    matrices: dict[str, tuple[Tensor, Tensor]]
    """`down` and `up` by the name of their target, on the host, with all scaling in `up`."""
    copies_base_weights: bool
    """Its file also holds weights of the base model, which were equal when it was read."""


def adapter_files(checkpoint: Checkpoint) -> tuple[Path, Path]:
    config = checkpoint.find(CONFIG_FILE)
    weights = config and next(filter(None, map(checkpoint.find, _WEIGHTS)), None)
    if not (config and weights):
        missing = " or ".join(_WEIGHTS) if config else CONFIG_FILE
        raise ValueError(f"no {missing} is there; pass the folder or hub name of a PEFT adapter")
    return config, weights


class AdapterReader:
    def __init__(self, model: CausalLM, targets: Mapping[str, Target]) -> None:
        self._model, self._targets = model, targets

    def read(self, config_file: Path, weights_file: Path) -> Adapter:
        config = PeftConfig(Checkpoint(str(config_file.parent)).read_json(config_file.name) or {})
        copies_base_weights = False
        found: dict[tuple[str, bool], dict[str, Tensor]] = collections.defaultdict(dict)
        for stored, tensor in read_weights(weights_file):
            name = stored.removeprefix("base_model.model.")
            if match := _MATRIX.fullmatch(name):
                found[match[1], bool(match[2])][match[3]] = tensor
            else:
                self._require_unchanged(name.replace(".base_layer.", "."), tensor)
                copies_base_weights = True
        # Of the whole adapter, so that all ranks tell adapters apart alike.
        matrices, digest, shard = {}, hashlib.sha256(), self._model.shard
        named = ((self._model.own_name(f"{key[0]}.weight"), key) for key in sorted(found))
        # A part without a name never runs here: a vision tower, say.
        names = {key: own.removesuffix(".weight") for own, key in named if own}
        if not names:
            raise ValueError(f"{weights_file.name} holds no LoRA matrix for this model")
        for (path, looks_up), name in names.items():
            pair = found[path, looks_up]
            if len(pair) < 2:
                raise ValueError(f"{path} has only lora_{next(iter(pair))}")
            down, up = pair["A"], pair["B"]
            config.require_targeted(path)
            # The file's name for the layer, since the digest is part of a KV connector's keys.
            described = (path, list(down.shape), config.alpha(path), config.use_rslora)
            digest.update(repr(described).encode())
            for matrix in (down, up):
                digest.update(matrix.float().flatten().numpy().data)
            if cut := shard.cuts.get(name):
                down, up = _own_part(cut, looks_up, down, up)
            if shard.holds(name):
                matrices[name] = self._matrices(
                    path, self._targets.get(name), looks_up, down, up, config
                )
        return Adapter(digest.digest(), matrices, copies_base_weights)

    def _matrices(
        self,
        path: str,
        target: Target | None,
        looks_up: bool,
        down: Tensor,
        up: Tensor,
        config: PeftConfig,
    ) -> tuple[Tensor, Tensor]:
        if target is None or target.looks_up != looks_up:
            raise ValueError(
                f"it adapts {path}, and this model has no such layer, or none that takes an "
                "adapter: experts, routers, vision towers and kv_b_proj do not"
            )
        *_, most, inputs = target.layer.down.shape
        rank, outputs = down.numel() // inputs, target.lines.stop - target.lines.start
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise ValueError(
                f"{path} has matrices {list(down.shape)} and {list(up.shape)}, and the layer has "
                f"{inputs} inputs and {outputs} outputs; is it for another base model?"
            )
        if rank > most:
            raise ValueError(f"{path} has rank {rank}, and max_lora_rank is {most}; raise that")
        scale = config.alpha(path) / (math.sqrt(rank) if config.use_rslora else rank)
        dtype = target.layer.down.dtype
        down, up = down.to(dtype, copy=True), (up.float() * (scale * target.factor)).to(dtype)
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(f"{path} holds NaN, or values too large for {dtype}")
        return down.contiguous(), up.contiguous()

    def _require_unchanged(self, name: str, tensor: Tensor) -> None:
        """PEFT saves a copy of an embedding or head that it adapts."""
        if (own := self._model.own_name(name)) is None or not self._model.shard.holds(own):
            return
        base, tensor = (
            dict(weight_targets(self._model)).get(own),
            self._model.shard.take(own, tensor),
        )
        fits = base is not None and base.shape == tensor.shape
        if base is None or not fits or not _same_but_for_rounding(base, tensor):
            raise ValueError(
                f"it brings its own {name} (modules_to_save, a bias or added tokens), which "
                "differs from the model's; merge it into the base model"
            )


def _own_part(cut: LayerShard, looks_up: bool, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    cuts_down = looks_up or cut.axis == INPUTS
    if down.ndim != 2 or up.ndim != 2 or (down.shape[1] if cuts_down else len(up)) != cut.whole:
        raise ValueError("its matrices do not fit their layers; is it for another base model?")
    return (cut.along(down, 1), up) if cuts_down else (down, cut.along(up, 0))


def _same_but_for_rounding(base: Tensor, stored: Tensor) -> bool:
    lines = zip(base.split(4096), stored.split(4096), strict=True)
    return all(
        torch.equal(x, y.to(x)) or torch.equal(x.to(y.dtype), y.to(x.device)) for x, y in lines
    )
