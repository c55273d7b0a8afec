"""Giving a model its weights."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from tqdm import tqdm

from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.layers.linear import Matrix
from stepgraph.models.quantization.packing import Packer, packable_elements

_HEAD = "lm_head.weight"

_Named = tuple[str, str, Tensor]
"""The checkpoint's name, the model's, and the tensor."""


def weight_bytes(model: CausalLM, dtype: torch.dtype, packed_bits: int | None = None) -> int:
    """With `packed_bits`, the least that it will take once it is packed."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    size = parameters * dtype.itemsize + sum(buffer.nbytes for buffer in model.buffers())
    saved = packable_elements(model) * (8 * dtype.itemsize - packed_bits) if packed_bits else 0
    return size - saved // 8


def randomize_weights(
    model: CausalLM,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
    packer: Packer | None,
    borrowed: Mapping[str, nn.Parameter],
) -> None:
    generator = torch.Generator(device).manual_seed(seed)
    if packer:
        packer.randomize(model, generator)
    _allocate(model, device, dtype, borrowed)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        if name not in borrowed:
            parameter.normal_(1.0 if is_gain else 0.0, 0.02, generator=generator)


def load_weights(
    model: CausalLM,
    tensors: Iterable[tuple[str, Tensor]],
    device: torch.device,
    dtype: torch.dtype,
    packer: Packer | None,
    borrowed: Mapping[str, nn.Parameter],
) -> None:
    """Move the model to `device`, and fill it from a checkpoint's (name, tensor) pairs."""
    named: Iterable[_Named] = (
        (stored, *pair)
        for stored, tensor in tensors
        for pair in model.own_tensors(stored, tensor)
        if pair[0] not in borrowed
    )
    if packer:
        plain = packer.pack(model, {name: tensor for _, name, tensor in named})
        named = ((name, name, tensor) for name, tensor in plain.items())
    _allocate(model, device, dtype, borrowed)
    _fill(model, named, borrowed.keys())


def _allocate(
    model: CausalLM, device: torch.device, dtype: torch.dtype, borrowed: Mapping[str, nn.Parameter]
) -> None:
    """Parameters are left unwritten, and ties between them are kept."""
    allocated = {
        parameter: nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=device), False)
        for name, parameter in model.named_parameters()
        if name not in borrowed
    } | {model.get_parameter(name): theirs for name, theirs in borrowed.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, allocated[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros_like(buffer, device=device))
    model.to(device)


def _fill(model: CausalLM, tensors: Iterable[_Named], borrowed: Collection[str]) -> None:
    targets = {name: target for name, target in weight_targets(model) if name not in borrowed}
    tied_to = next((name for name, x in targets.items() if x is model.lm_head.weight), _HEAD)
    missing = set(targets)
    head: Tensor | None = None
    total = sum(parameter.nbytes for parameter in model.parameters())
    with tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True, leave=False) as bar:
        for stored_name, name, tensor in tensors:
            check_weight(stored_name, tensor, targets.get(name))
            if name == _HEAD and tied_to != _HEAD:
                head = tensor
            elif name not in missing and not torch.equal(tensor.to(targets[name]), targets[name]):
                raise ValueError(f"the checkpoint holds {stored_name} twice, with different values")
            else:
                bar.update(targets[name].copy_(tensor).nbytes)
            missing.discard(name)

    if tied_to != _HEAD:
        missing.discard(_HEAD)
    if head is not None:
        _load_tied_head(model, head, embedding_loaded=tied_to not in missing)
        missing.discard(tied_to)
    if missing:
        missing -= _tied_to_loaded(targets, missing)
    if missing == {_HEAD}:
        raise ValueError(
            f"the checkpoint lacks the weight {_HEAD}; if the embedding is the head too, set "
            "tie_word_embeddings in config.json or hf_overrides"
        )
    if missing:
        raise ValueError(
            f"the checkpoint lacks the weight {some_of(missing)}; "
            "check that config.json belongs to it and that the download is whole"
        )


def _tied_to_loaded(targets: Mapping[str, Tensor], missing: set[str]) -> set[str]:
    """A checkpoint holds tied parameters only once, as with BERT's two names for one bias."""
    memory = {name: (target.data_ptr(), target.shape) for name, target in targets.items()}
    loaded = {memory[name] for name in targets.keys() - missing - {_HEAD}}
    return {name for name in missing if memory[name] in loaded}


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more


def weight_targets(model: CausalLM) -> Iterator[tuple[str, Tensor]]:
    """Each name that a checkpoint holds, with the view that its tensor goes into."""
    for path, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        buffers = dict(module.named_buffers(recurse=False))
        saved = buffers.keys() & module.state_dict().keys() if buffers else ()
        for name, tensor in (parameters | {name: buffers[name] for name in saved}).items():
            if isinstance(module, Matrix) and name in parameters:
                for piece in module.pieces(path):
                    view = piece.of(tensor)
                    yield f"{piece.name}.{name}", view.t() if module.transposed else view
            else:
                yield f"{path}.{name}".lstrip("."), tensor


def check_weight(name: str, tensor: Tensor, target: Tensor | None) -> None:
    advice = "check that config.json belongs to this checkpoint"
    if name.endswith(".qweight"):
        advice = 'if it is quantized, pass quantization="gptq" or "awq"'
    if target is None:
        raise ValueError(f"the checkpoint has an unexpected weight {name}; {advice}")
    if tensor.shape != target.shape:
        raise ValueError(
            f"weight {name} has shape {list(tensor.shape)}, not {list(target.shape)}; {advice}"
        )
    if target.is_floating_point() and (tensor.itemsize < 2 or not tensor.is_floating_point()):
        raise ValueError(
            f"weight {name} is quantized ({tensor.dtype}) in a way that config.json does not name"
        )


def _load_tied_head(model: CausalLM, head: Tensor, embedding_loaded: bool) -> None:
    """A head saved in spite of the tie stands in for the embedding, or wins where it differs."""
    shared = model.lm_head.weight
    if not embedding_loaded:
        shared.copy_(head)
    elif not torch.equal(head := head.to(shared), shared):
        model.lm_head.weight = nn.Parameter(head.clone(), requires_grad=False)
