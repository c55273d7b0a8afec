"""Integer helpers for launchers.

Triton has functions of the same names, which can also run inside kernels. A call of those costs
microseconds, and a launcher makes several for every layer of every step that is not replayed.
"""


def cdiv(numerator: int, denominator: int) -> int:
    """Division that rounds up."""
    return (numerator + denominator - 1) // denominator


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least `n`, or 0 for 0."""
    return 1 << (n - 1).bit_length() if n else 0
