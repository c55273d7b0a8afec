"""What makes two models the same one: their settings, and their weights' bits."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LINE_WORDS, _LINES_AT_ONCE = 4096, 1024


def settings_of(model: nn.Module) -> dict[str, Any]:
    """The numbers and names that its layers took from the config."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in (vars(module) | {"class": type(module).__name__}).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    }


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
