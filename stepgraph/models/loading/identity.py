"""What makes two models the same one: the fields of their configs, and their weights' bits."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.loading.config_fields import is_harmless, is_read

_LINE_WORDS, _LINES_AT_ONCE = 4096, 1024

# They change no forward pass. The engine's dtype is chosen once, and compared on its own.
_READ_OUTSIDE_THE_MODEL = ("dtype", "torch_dtype", "eos_token_id", "tokenizer_class")


def computation_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config.json that may change the model's logits.

    Those of nested configs get dotted names, such as `text_config.hidden_act`.
    """
    kept = {}
    for name, value in fields.items():
        if name == "pad_token_id" and "roberta" in str(fields.get("model_type")):
            kept[name] = value  # its positions count from there
        elif is_harmless(name) or name in _READ_OUTSIDE_THE_MODEL:
            continue
        elif name == "architectures" and isinstance(value, list):
            kept[name] = [str(x).removeprefix("FSDP") for x in value]
        elif isinstance(value, Mapping) and "model_type" in value:
            kept |= {f"{name}.{inner}": x for inner, x in computation_fields(value).items()}
        else:
            kept[name] = value
    return kept


def differing_fields(
    model_class: type[CausalLM], first: dict[str, Any], second: dict[str, Any]
) -> set[str]:
    """The fields that a model reads and two configs differ in, once transformers has read both.

    Saving a config again adds its defaults and moves fields, which makes no other model.
    """
    changed = _unequal(computation_fields(first), computation_fields(second))
    outer_names = {name.partition(".")[0] for name in changed}
    unread = {name for name in outer_names if not is_read(name, model_class, first)}
    first = {name: value for name, value in first.items() if name not in unread}
    second = {name: value for name, value in second.items() if name not in unread}
    as_written = _unequal(computation_fields(first), computation_fields(second))
    if not as_written:
        return set()
    first_read = _read_by_transformers(first)
    second_read = _read_by_transformers(second)
    if first_read is None or second_read is None:
        return as_written
    return _unequal(first_read, second_read)


def _unequal(first: dict[str, Any], second: dict[str, Any]) -> set[str]:
    in_only_one = first.keys() ^ second.keys()
    return in_only_one | {x for x in first.keys() & second.keys() if first[x] != second[x]}


def _read_by_transformers(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if transformers has no class for the config, or refuses it."""
    from transformers import AutoConfig  # takes seconds, so only for configs that differ

    try:
        config = AutoConfig.for_model(**copy.deepcopy(dict(fields)))
    except Exception:  # its checks raise several kinds
        return None
    read = computation_fields(json.loads(config.to_json_string(use_diff=False)))
    # Every field that has a default is present now, so null and absent mean the same.
    return {name: value for name, value in read.items() if value is not None}


def digest_of(tensors: Iterable[Tensor]) -> bytes:
    """The device folds each 16 KiB into 64 bits, since hashing gigabytes on the host is slow."""
    factors = np.frombuffer(hashlib.shake_128(b"stepgraph").digest(8 * _LINE_WORDS), "<i8") | 1
    digest, on_device = hashlib.sha256(), torch.from_numpy(factors)
    for tensor in tensors:
        data, on_device = tensor.flatten().view(torch.uint8), on_device.to(tensor.device)
        whole = len(data) - len(data) % (4 * _LINE_WORDS)
        lines = data[:whole].view(torch.int32).view(-1, _LINE_WORDS)
        sums = [(part * on_device).sum(1) for part in lines.split(_LINES_AT_ONCE)]
        digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        digest.update(
            torch.cat([torch.cat(sums).view(torch.uint8), data[whole:]]).cpu().numpy().data
        )
    return digest.digest()
