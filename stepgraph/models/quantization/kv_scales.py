"""Loading a checkpoint's scales for an FP8 KV cache into the attention layers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.attention import CachedLayer, MLAAttention
from stepgraph.models.quantization.config_checks import require
from stepgraph.models.quantization.method import ConfigFields
from stepgraph.models.quantization.schemes import kv_cache_scheme

_Pairs = list[tuple[str, Tensor]]

_KEY = 0
_VALUE = 1
_SCALE_NAMES = ("k_scale", "v_scale")
_SCALES = {
    ".k_scale": (_KEY,),
    ".v_scale": (_VALUE,),
    ".kv_scale": (_KEY, _VALUE),
    # Early compressed-tensors calibrated the projections' outputs.
    ".k_proj.output_scale": (_KEY,),
    ".v_proj.output_scale": (_VALUE,),
}
"""By the end of a tensor's name: the entries of `CachedLayer.kv_scales` that it fills."""
_OFFSETS = (".k_zero_point", ".v_zero_point", ".k_proj.k_bias", ".v_proj.v_bias")
_UNUSED = (".q_scale", ".q_zero_point", ".prob_scale")
"""Attention quantizes neither its queries nor its probabilities."""
_ADVICE = 'pass kv_cache_dtype="auto" for a cache in the model\'s dtype'


@dataclass(frozen=True)
class KVScaleLoader:
    """Takes the KV cache's tensors from a checkpoint that has a `quantization_config`."""

    is_fp8_cache: bool
    """Otherwise the tensors are dropped."""
    is_declared: bool
    """Whether the config says that there are scales. Some checkpoints have them anyway."""
    device: torch.device

    def split(self, tensors: Iterable[tuple[str, Tensor]]) -> tuple[_Pairs, _Pairs]:
        """The tensors for `load` or `plan_writes`, and those that are not the KV cache's."""
        taken = []
        others = []
        for name, tensor in tensors:
            if name.endswith(".output_scale") and not self.is_declared:
                others.append((name, tensor))
            elif name.endswith((*_SCALES, *_OFFSETS)):
                taken.append((name, tensor))
            elif not name.endswith(_UNUSED):
                others.append((name, tensor))
        if not self.is_fp8_cache:
            return [], others
        return taken, others

    def load(self, model: Backbone, tensors: _Pairs, is_dummy: bool) -> None:
        """Call it last: the transformers bridge creates its attention layers after loading."""
        # The weights that replace dummy ones may bring scales.
        if not (tensors or (self.is_fp8_cache and (self.is_declared or is_dummy))):
            return
        for layer in _cached_layers(model).values():
            layer.kv_scales = torch.ones(2, dtype=torch.float32, device=self.device)
        for write in self.plan_writes(model, tensors, is_whole=True).values():
            write()

    def plan_writes(
        self, model: Backbone, tensors: _Pairs, is_whole: bool
    ) -> dict[str, Callable[[], object]]:
        """A write for each scale. A whole checkpoint gives a scale of 1 to a layer without any."""
        if not (tensors or is_whole):
            return {}
        layers = _cached_layers(model)
        scales = _read_scales(model, layers, tensors)
        writes: dict[str, Callable[[], object]] = {}
        for path, layer in layers.items():
            given = scales.get(path, {})
            if layer.kv_scales is None:
                if given:
                    raise ValueError(
                        f"{path} was loaded without KV cache scales, and cannot take any; "
                        "build a new LLM for these weights"
                    )
                continue
            if is_whole:
                _require_both(path, layer, given)
                given = {_KEY: 1.0, _VALUE: 1.0} | given
            for index, scale in given.items():
                write = partial(layer.kv_scales[index].fill_, scale)
                writes[f"{path}.{_SCALE_NAMES[index]}"] = write
        return writes


def check_kv_cache_scheme(fields: ConfigFields) -> None:
    """Refuse an FP8 cache if the checkpoint's scales are for another kind."""
    scheme = kv_cache_scheme(fields)
    try:
        if isinstance(scheme, dict):
            require("kv_cache_scheme", scheme, type=("float",), num_bits=(8, None))
            require("kv_cache_scheme", scheme, symmetric=(True, None), dynamic=(False, None))
            require("kv_cache_scheme", scheme, strategy=("tensor", "attn_head", None))
        else:
            stated = {"kv_cache_scheme": scheme}
            require("a checkpoint", stated, kv_cache_scheme=("static", "fp8", None))
    except ValueError as error:
        raise ValueError(f"for an FP8 KV cache, {error}; {_ADVICE}") from None


def _cached_layers(model: Backbone) -> dict[str, CachedLayer]:
    """By the name of the module that holds each, which is a checkpoint's attention block."""
    layers = {path: x for path, x in model.named_modules() if isinstance(x, CachedLayer)}
    return {path.rpartition(".")[0]: layer for path, layer in layers.items()}


def _read_scales(
    model: Backbone, layers: dict[str, CachedLayer], tensors: _Pairs
) -> dict[str, dict[int, float]]:
    """By attention block, and then by index in `kv_scales`."""
    scales: dict[str, dict[int, float]] = {}
    for checkpoint_name, whole in tensors:
        for name, tensor in model.map_weights(checkpoint_name, whole):
            if name.endswith(_OFFSETS):
                if tensor.float().any():
                    raise ValueError(
                        f"an FP8 KV cache with offsets ({checkpoint_name}) is not supported; "
                        f"{_ADVICE}"
                    )
                continue
            ending = next(ending for ending in _SCALES if name.endswith(ending))
            block = _attention_block(model, layers, name.removesuffix(ending), checkpoint_name)
            scale = _checked_scale(checkpoint_name, tensor)
            scales.setdefault(block, {}).update(dict.fromkeys(_SCALES[ending], scale))
    return scales


def _attention_block(
    model: Backbone, layers: dict[str, CachedLayer], owner: str, checkpoint_name: str
) -> str:
    """A scale belongs to the block or, as ModelOpt's do, to one of its layers."""
    parent = owner.rpartition(".")[0]
    if owner not in layers and parent in layers:
        return parent
    try:
        # An encoder's block has no cache, and leaves its scales unused.
        model.get_submodule(parent if owner.endswith("_proj") else owner)
    except AttributeError:
        raise ValueError(f"{checkpoint_name} is a KV cache scale of no attention layer") from None
    return owner


def _checked_scale(name: str, tensor: Tensor) -> float:
    """Of scales by head, the largest: it covers every head, and FP8's precision is relative."""
    values = tensor.float().flatten().tolist()
    if not values or not all(0 < value < math.inf for value in values):
        raise ValueError(f"{name} must be positive and finite, not {values[:4]}; {_ADVICE}")
    return max(values)


def _require_both(path: str, layer: CachedLayer, given: dict[int, float]) -> None:
    needed = {_KEY} if isinstance(layer, MLAAttention) else {_KEY, _VALUE}
    if given and (lacking := needed - given.keys()):
        raise ValueError(
            f"the checkpoint has one KV cache scale for {path}, and lacks its "
            f"{_SCALE_NAMES[min(lacking)]}; {_ADVICE}"
        )
