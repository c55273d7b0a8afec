"""Integer helpers for the host. This module needs neither torch nor Triton.

Triton has some of them too, which can also run inside kernels. A call of those costs
microseconds, and a launcher makes several for every layer of every step that is not replayed.
"""

from typing import TypeVar

import numpy as np

_Integers = TypeVar("_Integers", int, np.ndarray)


def cdiv(numerator: _Integers, denominator: _Integers | int) -> _Integers:
    """Division that rounds up."""
    return (numerator + denominator - 1) // denominator


def round_up(value: _Integers, multiple: int) -> _Integers:
    return cdiv(value, multiple) * multiple


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`, or 0 for 0."""
    return 1 << (n - 1).bit_length() if n else 0
