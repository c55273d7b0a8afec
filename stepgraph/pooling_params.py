"""What a request asks of its embedding."""

from dataclasses import dataclass

from stepgraph.config import checks

__all__ = ["PoolingParams"]


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    """Truncate the embedding to this size before normalizing it, for Matryoshka models."""
    normalize: bool | None = None
    """None follows the checkpoint."""

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            checks.integer("dimensions", self.dimensions, 1)
        if self.normalize is not None:
            checks.flag("normalize", self.normalize)
