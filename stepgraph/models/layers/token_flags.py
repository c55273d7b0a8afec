"""What an encoder must know of a token besides its id, carried in the id's high bits.

So the step's tables and kernels need nothing more. A vocabulary has at most 2**24 entries.
"""

from torch import Tensor

SECOND_TYPE = 1 << 24
"""The token's type id is 1, as in the second text of a pair."""
UNATTENDED = 1 << 25
"""No token attends to it, as to the padding of a ColBERT query."""


def ids_of(tokens: Tensor) -> Tensor:
    return tokens & (SECOND_TYPE - 1)


def type_ids_of(tokens: Tensor) -> Tensor:
    return ((tokens & SECOND_TYPE) != 0).to(tokens.dtype)


def is_attended(tokens: Tensor) -> Tensor:
    return (tokens & UNATTENDED) == 0
