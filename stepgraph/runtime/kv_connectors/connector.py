"""What a place that keeps blocks must offer."""

import abc
from collections.abc import Sequence

from torch import Tensor


class Connector(abc.ABC):
    """A key stands for a block's tokens, all before them, and whatever else shapes its contents.

    The scheduler's side is asked while a step is planned. The step's side moves `blocks`, which
    are [keys, block bytes] of uint8 on the device, in the order of the device's other work.
    """

    @abc.abstractmethod
    def claim(self, keys: Sequence[bytes]) -> int:
        """Scheduler's side: how many of the first `keys` it has whole. Those must then load."""

    @abc.abstractmethod
    def refresh(self, key: bytes) -> bool:
        """Scheduler's side: whether it has the key, which then counts as just used."""

    @abc.abstractmethod
    def load(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        """Step's side."""

    @abc.abstractmethod
    def drop_claims(self) -> None:
        """Step's side: all that was claimed has been loaded, or never will be."""

    @abc.abstractmethod
    def save(self, keys: Sequence[bytes], blocks: Tensor) -> None:
        """Step's side. It makes room by dropping the blocks that were used longest ago."""
