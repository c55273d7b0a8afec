"""How MXFP4 weights are stored: E2M1 values, with an E8M0 scale for every 32 of them.

An E2M1 *code* has a sign, two bits of exponent and one of mantissa. Put in bits 15, 8, 7 and 6 of a
bfloat16, they read as the code's value times 2^-126. An E8M0 byte stands for 2^(byte - 127).

As with INT4, a pack of 32 values is eight int16 words, and word j holds values j, 8 + j, 16 + j and
24 + j. But a value's bits are not adjacent. They lie where few instructions move them to those four
bits: the first value's are there already, the second's and third's are 3 and 6 bits lower, and the
fourth has the bits that are left.
"""

import functools

import torch
from torch import Tensor

GROUP_SIZE = 32
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""Of the codes from 0 to 7. Those from 8 to 15 are their negatives."""
MAX_SCALE_BYTE = 160
"""2^33. The kernels multiply by 2^94 times a scale, which must be a finite bfloat16."""

_BIT_POSITIONS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
"""For each of a word's four values, the positions of its code's bits, from the lowest."""


def pack_codes(codes: Tensor) -> Tensor:
    """[..., in_features] codes from 0 to 15, packed as [..., in_features / 8] int32."""
    by_index = codes.unflatten(-1, (-1, 4, 8)).unbind(-2)  # four of [..., pack, word]
    patterns = _bit_patterns(codes.device)
    words = sum(table[x.int()] for table, x in zip(patterns, by_index, strict=True))
    assert isinstance(words, Tensor)
    return words.flatten(-2).contiguous().view(torch.int32)


def unpack_values(packed: Tensor) -> Tensor:
    """The float32 values [..., in_features] of the codes that `pack_codes` packed."""
    words = packed.view(torch.int16).unflatten(-1, (-1, 8)).int() & 0xFFFF  # [..., pack, word]
    return _values_of_words(packed.device)[words].transpose(-1, -2).flatten(-3)


def e8m0_to_float(scales: Tensor) -> Tensor:
    """From E8M0 values or their bytes. The byte 255 is NaN."""
    exponents = scales.view(torch.uint8).float()
    return torch.exp2(exponents - 127).masked_fill(exponents == 255, torch.nan)


@functools.cache
def _bit_patterns(device: torch.device) -> Tensor:
    """[4, 16] int16: the bits that each code sets in a word, as each of its four values."""
    patterns = [
        [
            sum((code >> bit & 1) << position for bit, position in enumerate(row))
            for code in range(16)
        ]
        for row in _BIT_POSITIONS
    ]
    return torch.tensor(patterns, device=device).short()


@functools.cache
def _values_of_words(device: torch.device) -> Tensor:
    """[65536, 4]: the four values of every word."""
    words = torch.arange(2**16, device=device)[:, None, None]
    bits = words >> torch.tensor(_BIT_POSITIONS, device=device) & 1
    codes = (bits << torch.arange(4, device=device)).sum(-1)
    magnitudes = torch.tensor(E2M1_VALUES, device=device)
    return torch.cat([magnitudes, -magnitudes])[codes]
