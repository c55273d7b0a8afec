"""The interface of a KV connector."""

import abc
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor


class Connector(abc.ABC):
    """Stores KV blocks by key. A key covers the model, the block's tokens and all before them.

    `claim` and `refresh` only look keys up. `load` and `save` copy `blocks`, a uint8 tensor of
    [len(keys), block_bytes] on the device, in stream order with the device's other work.
    """

    def prefetch(self, keys: Sequence[bytes]) -> Future[Any] | None:
        """Start on the next `claim`, if that would be slow. It is quick once the result is done."""
        return None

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

    def last_save(self) -> Future[None] | None:
        """It is done once other processes can see all that has been saved so far."""
        return None

    def close(self) -> None:
        """Finish every save."""
