"""Whether an engine generates or embeds, and how it pools."""

from typing import Annotated, Any, TypedDict

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, one_of


class PoolerConfig(TypedDict, total=False):
    """The keys of `pooler_config`."""

    pooling_type: str
    normalize: bool


@argument_group
class PoolingArguments:
    """Embeddings"""

    runner: Annotated[
        str,
        one_of("auto", "generate", "pooling"),
        "'generate', or 'pooling' for embeddings. 'auto' pools only with an encoder.",
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any] | None,
        checks.mapping,
        "Overrides the checkpoint's 'pooling_type' ('CLS', 'MEAN' or 'LAST') and 'normalize'.",
    ] = None
