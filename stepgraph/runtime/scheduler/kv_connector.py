"""The scheduler's view of a KV connector."""

from typing import Protocol


class KVConnectorScheduler(Protocol):
    """Keeps KV blocks outside the cache. With a connector, the cache has a single group.

    `hashes[i]` is the hash of `blocks[i]`. `blocks` may be the longer list.
    """

    def can_load(self, hashes: list[bytes]) -> bool:
        """Whether `schedule_loads` would be quick. If not, the connector is working on it."""

    def schedule_loads(self, hashes: list[bytes], blocks: list[int]) -> int:
        """Returns how many leading blocks the connector will fill before the next forward pass."""

    def schedule_saves(self, hashes: list[bytes], blocks: list[int], after_step: bool) -> None:
        """Offer full blocks. With `after_step`, the step being scheduled has yet to fill them."""
