"""Giving a model its weights."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from tqdm import tqdm

from stepgraph.models.layers import CausalLM, Linear, MergedLinear

_HEAD = "lm_head.weight"


def weight_bytes(model: CausalLM, dtype: torch.dtype) -> int:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return parameters * dtype.itemsize + sum(buffer.nbytes for buffer in model.buffers())


def allocate_weights(model: CausalLM, device: torch.device, dtype: torch.dtype) -> None:
    """Move the model to `device`, with its parameters unwritten and ties between them kept."""
    allocated = {
        parameter: nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=device), False)
        for parameter in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, allocated[parameter])
    model.to(device)


def randomize_weights(model: CausalLM, seed: int) -> None:
    generator = torch.Generator(model.lm_head.weight.device).manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.normal_(1.0 if is_gain else 0.0, 0.02, generator=generator)


def load_weights(model: CausalLM, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Fill every parameter from a checkpoint's (name, tensor) pairs."""
    targets = dict(_targets(model))
    tied_to = next(name for name, target in targets.items() if target is model.lm_head.weight)
    missing = set(targets)
    head: Tensor | None = None
    total = sum(parameter.nbytes for parameter in model.parameters())
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False) as bar:
        for stored_name, tensor in tensors:
            name = stored_name
            for prefix in model.checkpoint_prefixes:
                name = name.removeprefix(prefix)
            if name not in targets and stored_name.endswith(model.ignored_weights):
                continue
            _check(stored_name, tensor, targets.get(name))
            if name == _HEAD and tied_to != _HEAD:
                head = tensor
            else:
                bar.update(targets[name].copy_(tensor).nbytes)
            missing.discard(name)

    if tied_to != _HEAD:
        missing.discard(_HEAD)
    if head is not None:
        _load_tied_head(model, head, embedding_loaded=tied_to not in missing)
        missing.discard(tied_to)
    if missing:
        names = sorted(missing)
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise ValueError(
            f"the checkpoint lacks the weight {', '.join(names[:5])}{more}; "
            "check that config.json belongs to it and that the download is whole"
        )


def _targets(model: CausalLM) -> Iterator[tuple[str, Tensor]]:
    """Each name that a checkpoint holds, with the view that its tensor goes into. The head last."""
    modules = sorted(model.named_modules(), key=lambda named: named[1] is model.lm_head)
    for path, module in modules:
        parent = path[: path.rfind(".") + 1]
        saved = module.state_dict(keep_vars=True)
        for name, tensor in ((name, saved[name]) for name in saved if "." not in name):
            if isinstance(module, MergedLinear):
                views = tensor.split(module.sizes)
                names = (f"{parent}{part}.{name}" for part in module.parts)
                yield from zip(names, views, strict=True)
            else:
                flipped = isinstance(module, Linear) and module.transposed
                yield f"{path}.{name}".lstrip("."), tensor.t() if flipped else tensor


def _check(name: str, tensor: Tensor, target: Tensor | None) -> None:
    advice = "check that config.json belongs to this checkpoint"
    if target is None:
        raise ValueError(f"the checkpoint has an unexpected weight {name}; {advice}")
    if tensor.shape != target.shape:
        raise ValueError(
            f"weight {name} has shape {list(tensor.shape)}, not {list(target.shape)}; {advice}"
        )
    if target.is_floating_point() and (tensor.itemsize < 2 or not tensor.is_floating_point()):
        raise ValueError(f"weight {name} is quantized ({tensor.dtype}); use an unquantized one")


def _load_tied_head(model: CausalLM, head: Tensor, embedding_loaded: bool) -> None:
    """A head saved in spite of the tie stands in for the embedding, or wins where it differs."""
    shared = model.lm_head.weight
    if not embedding_loaded:
        shared.copy_(head)
    elif not torch.equal(head := head.to(shared), shared):
        model.lm_head.weight = nn.Parameter(head.clone(), requires_grad=False)
