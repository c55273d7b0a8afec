"""Telling whether two models are the same: by their config fields, and by a weight digest."""

import copy
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepgraph.models.backbone import Backbone
from stepgraph.models.loading.config_fields import is_harmless, is_read

_WORDS_PER_CHUNK = 4096  # of 32 bits
_CHUNKS_PER_BATCH = 1024  # bounds the size of the int64 temporary

# They change no forward pass. The engine's dtype is chosen once, and compared on its own.
_READ_OUTSIDE_THE_MODEL = ("dtype", "torch_dtype", "eos_token_id", "tokenizer_class")


def computation_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config.json that may change the model's logits.

    Those of nested configs get dotted names, such as `text_config.hidden_act`.
    """
    kept = {}
    for name, value in fields.items():
        if name == "pad_token_id" and "roberta" in str(fields.get("model_type")):
            kept[name] = value  # RoBERTa's position ids start after it
        elif is_harmless(name) or name in _READ_OUTSIDE_THE_MODEL:
            continue
        elif name == "architectures" and isinstance(value, list):
            kept[name] = [str(architecture).removeprefix("FSDP") for architecture in value]
        elif isinstance(value, Mapping) and "model_type" in value:
            for inner_name, inner_value in computation_fields(value).items():
                kept[f"{name}.{inner_name}"] = inner_value
        else:
            kept[name] = value
    return kept


def differing_fields(
    model_class: type[Backbone], first: dict[str, Any], second: dict[str, Any]
) -> set[str]:
    """The fields that a model reads and two configs differ in, once transformers has read both.

    Saving a config again adds defaults and moves fields, and that must not count as a difference.
    """
    changed = _unequal_keys(computation_fields(first), computation_fields(second))
    outer_names = {name.partition(".")[0] for name in changed}
    unread = {name for name in outer_names if not is_read(name, model_class, first)}
    first = {name: value for name, value in first.items() if name not in unread}
    second = {name: value for name, value in second.items() if name not in unread}
    as_written = _unequal_keys(computation_fields(first), computation_fields(second))
    if not as_written:
        return set()
    first_normalized = _normalized_by_transformers(first)
    second_normalized = _normalized_by_transformers(second)
    if first_normalized is None or second_normalized is None:
        return as_written
    return _unequal_keys(first_normalized, second_normalized)


def _unequal_keys(first: dict[str, Any], second: dict[str, Any]) -> set[str]:
    in_only_one = first.keys() ^ second.keys()
    in_both = first.keys() & second.keys()
    return in_only_one | {name for name in in_both if first[name] != second[name]}


def _normalized_by_transformers(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if transformers has no class for the config, or refuses it."""
    from transformers import AutoConfig  # takes seconds, so only for configs that differ

    try:
        config = AutoConfig.for_model(**copy.deepcopy(dict(fields)))
    except Exception:  # its checks raise several kinds
        return None
    read = computation_fields(json.loads(config.to_json_string(use_diff=False)))
    # Every field that has a default is present now, so null and absent mean the same.
    return {name: value for name, value in read.items() if value is not None}


def digest_tensors(tensors: Iterable[Tensor]) -> bytes:
    """A digest of the tensors' shapes, dtypes and bits.

    Hashing gigabytes on the host is slow. So the device first reduces each 16 KiB chunk to 64 bits,
    by a dot product with fixed odd multipliers, and the host hashes those sums and the remainder.
    """
    random_bytes = hashlib.shake_128(b"stepgraph").digest(8 * _WORDS_PER_CHUNK)
    multipliers = torch.from_numpy(np.frombuffer(random_bytes, "<i8") | 1)
    digest = hashlib.sha256()
    for tensor in tensors:
        multipliers = multipliers.to(tensor.device)
        data = tensor.flatten().view(torch.uint8)
        chunked_bytes = len(data) - len(data) % (4 * _WORDS_PER_CHUNK)
        chunks = data[:chunked_bytes].view(torch.int32).view(-1, _WORDS_PER_CHUNK)
        sums = [(batch * multipliers).sum(1) for batch in chunks.split(_CHUNKS_PER_BATCH)]
        reduced = torch.cat([torch.cat(sums).view(torch.uint8), data[chunked_bytes:]])
        digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
        digest.update(reduced.cpu().numpy().data)
    return digest.digest()
