"""Allocating a model's weights, and filling them from a checkpoint or with random values."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stepgraph.models.backbone import Backbone
from stepgraph.models.layers.linear import Linear, LinearBase
from stepgraph.models.layers.moe import HashRouter
from stepgraph.models.loading.mapped import prefetch, release
from stepgraph.models.loading.progress import progress_bar, status_line
from stepgraph.models.quantization.loader import QuantizedLoader

_LM_HEAD = "lm_head.weight"
_LAYER_INDEX = re.compile(r"(?<!experts)\.(\d+)\.")
_MAX_NAMES_SHOWN = 5
_QUANTIZED_ADVICE = (
    "only a language model's layers may be quantized, by a scheme that config.json names"
)


class _LoadedTensor(NamedTuple):
    checkpoint_name: str
    model_name: str
    tensor: Tensor


def randomize_weights(
    model: Backbone,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
    quantized_loader: QuantizedLoader | None,
    borrowed: Mapping[str, nn.Parameter],
) -> None:
    """`load_weights` for `load_format="dummy"`."""
    generator = torch.Generator(device).manual_seed(seed)
    if quantized_loader:
        quantized_loader.randomize(model, generator)
    allocate_weights(model, device, dtype, borrowed)
    for name, parameter in model.named_parameters():
        is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
        if name not in borrowed:
            parameter.normal_(1.0 if is_norm_weight else 0.0, 0.02, generator=generator)
    for module in model.modules():
        if isinstance(module, HashRouter):
            module.randomize_table(generator)


def load_weights(
    model: Backbone,
    tensors: Iterable[tuple[str, Tensor]],
    device: torch.device,
    dtype: torch.dtype,
    quantized_loader: QuantizedLoader | None,
    borrowed: Mapping[str, nn.Parameter],
) -> None:
    """Move the model to `device`, and fill it from a checkpoint's (name, tensor) pairs.

    `borrowed` are another model's parameters, which this one shares and does not load.
    """
    loaded: Iterable[_LoadedTensor]
    if quantized_loader:
        with status_line("Loading quantized weights"):
            groups = _by_decoder_layer(model, tensors, borrowed.keys())
            unquantized = quantized_loader.load(model, groups)
        loaded = (_LoadedTensor(name, name, tensor) for name, tensor in unquantized.items())
    else:
        loaded = _tensors_to_load(model, tensors, borrowed.keys())
    allocate_weights(model, device, dtype, borrowed)
    untied_weight = _fill(model, loaded, borrowed.keys())
    untie_head(model, untied_weight)


def fill_weights(model: Backbone, tensors: Iterable[tuple[str, Tensor]]) -> nn.Parameter | None:
    """The copies of `load_weights`, for an unquantized model. Pass the result to `untie_head`."""
    return _fill(model, _tensors_to_load(model, tensors, ()), ())


def untie_head(model: Backbone, weight: nn.Parameter | None) -> None:
    lm_head = model.get_lm_head()
    if lm_head and weight is not None:
        lm_head.weight = weight


def _tensors_to_load(
    model: Backbone, tensors: Iterable[tuple[str, Tensor]], borrowed: Collection[str]
) -> Iterator[_LoadedTensor]:
    """The checkpoint's tensors, renamed for the model and sharded for this rank."""
    # For a whole model the kernel's own readahead is right, and faster.
    is_shard = bool(model.shard.layer_shards or model.shard.absent - {"lm_head"})
    for checkpoint_name, full_tensor in tensors:
        for model_name, tensor in model.map_weights(checkpoint_name, full_tensor):
            if model_name in borrowed:
                continue
            if is_shard:
                prefetch(tensor)
            yield _LoadedTensor(checkpoint_name, model_name, tensor)
        release(full_tensor)


def _by_decoder_layer(
    model: Backbone, tensors: Iterable[tuple[str, Tensor]], borrowed: Collection[str]
) -> Iterator[tuple[dict[str, Tensor], dict[str, str]]]:
    """Tensors and their checkpoint names, by the model's names. Sharding may copy them."""
    groups: dict[str | None, list[tuple[str, Tensor]]] = {}
    for name, tensor in tensors:
        index = _LAYER_INDEX.search(name)
        groups.setdefault(index[1] if index else None, []).append((name, tensor))
    for group in groups.values():
        items = list(_tensors_to_load(model, group, borrowed))
        by_name = {item.model_name: item.tensor for item in items}
        yield by_name, {item.model_name: item.checkpoint_name for item in items}


def allocate_weights(
    model: Backbone, device: torch.device, dtype: torch.dtype, borrowed: Mapping[str, nn.Parameter]
) -> None:
    """Replace meta parameters with uninitialized ones on `device`. Tied parameters stay tied."""
    replacements = {}
    for name, parameter in model.named_parameters():
        if name not in borrowed:
            empty = torch.empty(parameter.shape, dtype=dtype, device=device)
            replacements[parameter] = nn.Parameter(empty, requires_grad=False)
    for name, parameter in borrowed.items():
        replacements[model.get_parameter(name)] = parameter
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device=device))
    model.to(device)


def _fill(
    model: Backbone, tensors: Iterable[_LoadedTensor], borrowed: Collection[str]
) -> nn.Parameter | None:
    """Copy the tensors into the allocated model, and raise if any weight is left unfilled.

    Returns the LM head's weight, if it must be untied from the embedding.
    """
    targets = {name: target for name, target in weight_targets(model) if name not in borrowed}
    # The first name of the LM head's weight is the embedding's, if the two are tied.
    lm_head = model.get_lm_head()
    head_names = (name for name, x in targets.items() if lm_head and x is lm_head.weight)
    tied_to = next(head_names, _LM_HEAD)
    head_is_tied = tied_to != _LM_HEAD
    missing = set(targets)
    stored_head: Tensor | None = None
    total = sum(parameter.nbytes for parameter in model.parameters())
    with progress_bar("Loading weights", total=total, unit="B", unit_scale=True) as bar:
        for checkpoint_name, name, tensor in tensors:
            check_weight(checkpoint_name, tensor, targets.get(name))
            check_routing_table(model, name, tensor)
            target = targets[name]
            if name == _LM_HEAD and head_is_tied:
                stored_head = tensor
            elif name not in missing and not torch.equal(tensor.to(target), target):
                raise ValueError(
                    f"the checkpoint holds {checkpoint_name} twice, with different values"
                )
            else:
                target.copy_(tensor)
                bar.update(target.nbytes)
            release(tensor)
            missing.discard(name)

    if head_is_tied:
        missing.discard(_LM_HEAD)
    untied = None
    if lm_head and stored_head is not None:
        untied = _load_tied_head(lm_head, stored_head, embedding_loaded=tied_to not in missing)
        missing.discard(tied_to)
    if missing:
        missing -= _tied_to_loaded(targets, missing)
    if missing == {_LM_HEAD}:
        raise ValueError(
            f"the checkpoint lacks the weight {_LM_HEAD}; if the embedding is the head too, set "
            "tie_word_embeddings in config.json or hf_overrides"
        )
    if missing:
        raise ValueError(
            f"the checkpoint lacks the weight {format_names(missing)}; "
            "check that config.json belongs to it and that the download is whole"
        )
    return untied


def _load_tied_head(
    lm_head: Linear, stored_head: Tensor, embedding_loaded: bool
) -> nn.Parameter | None:
    """Handle a checkpoint that stores an LM head although its config ties it to the embedding.

    If the embedding is missing, the head fills both. If the two differ, the head is returned.
    """
    tied_weight = lm_head.weight
    if not embedding_loaded:
        tied_weight.copy_(stored_head)
        return None
    stored_head = stored_head.to(tied_weight)
    if torch.equal(stored_head, tied_weight):
        return None
    return nn.Parameter(stored_head.clone(), requires_grad=False)


def _tied_to_loaded(targets: Mapping[str, Tensor], missing: set[str]) -> set[str]:
    """The missing names whose memory was filled under another name, as with BERT's tied bias."""
    memory = {name: (target.data_ptr(), target.shape) for name, target in targets.items()}
    loaded = {memory[name] for name in targets.keys() - missing - {_LM_HEAD}}
    return {name for name in missing if memory[name] in loaded}


def format_names(names: Collection[str]) -> str:
    """The first few names, for an error message."""
    text = ", ".join(sorted(names)[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        text += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    return text


def weight_targets(model: Backbone) -> Iterator[tuple[str, Tensor]]:
    """The name of each tensor that a checkpoint holds, with the view that it is copied into."""
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, LinearBase):  # it may merge several of the checkpoint's layers
                for part in module.weight_parts(path):
                    view = part.of(parameter)
                    yield f"{part.name}.{name}", view.t() if module.transposed else view
            else:
                yield f"{path}.{name}".lstrip("."), parameter
        for name, buffer in _persistent_buffers(module).items():
            yield f"{path}.{name}".lstrip("."), buffer


def _persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    buffers = dict(module.named_buffers(recurse=False))
    if not buffers:  # skip the cost of state_dict()
        return {}
    saved = module.state_dict()
    return {name: buffer for name, buffer in buffers.items() if name in saved}


def check_routing_table(model: Backbone, name: str, tensor: Tensor) -> None:
    """Raise a `ValueError` if `name` is a hash router's table, and `tensor` cannot be one."""
    path, _, suffix = name.rpartition(".")
    if suffix == "tid2eid" and isinstance(router := model.get_submodule(path), HashRouter):
        router.check_table(name, tensor)


def check_weight(name: str, tensor: Tensor, target: Tensor | None) -> None:
    """Raise a `ValueError` unless `tensor` can be copied into `target`."""
    advice = "check that config.json belongs to this checkpoint"
    if name.endswith((".qweight", ".qzeros", ".scales", ".g_idx")):
        advice = 'if it is quantized, pass quantization="gptq" or "awq"'
    elif name.endswith((".weight_scale", ".input_scale", "_proj.k_scale", "_proj.v_scale")):
        advice = _QUANTIZED_ADVICE
    if target is None:
        raise ValueError(f"the checkpoint has an unexpected weight {name}; {advice}")
    if tensor.shape != target.shape:
        raise ValueError(
            f"weight {name} has shape {list(tensor.shape)}, not {list(target.shape)}; {advice}"
        )
    if target.is_floating_point() and (tensor.itemsize < 2 or not tensor.is_floating_point()):
        raise ValueError(f"weight {name} is quantized ({tensor.dtype}); {_QUANTIZED_ADVICE}")
