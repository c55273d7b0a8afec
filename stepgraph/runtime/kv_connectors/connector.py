"""The interface of a KV connector."""

import abc
from collections.abc import Sequence

from torch import Tensor


class Connector(abc.ABC):
    """Stores KV blocks by key. A key covers the model, the block's tokens and all before them.

    `claim` and `refresh` only look keys up. `load` and `save` copy `blocks`, a uint8 tensor of
    [len(keys), block_bytes] on the device, in stream order with the device's other work.
    """

    @abc.abstractmethod
    def claim(self, keys: Sequence[bytes]) -> int:
        """How many leading `keys` are stored intact. They stay loadable until `drop_claims`."""

    @abc.abstractmethod
    def refresh(self, key: bytes) -> bool:
        """Whether the key is stored. If so, it becomes the most recently used."""

    @abc.abstractmethod
    def load(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        """Copy the blocks of claimed keys into `blocks`."""

    @abc.abstractmethod
    def drop_claims(self) -> None:
        """Every claimed key has been loaded, or never will be."""

    @abc.abstractmethod
    def save(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        """Store `blocks`, evicting the least recently used to make room."""
