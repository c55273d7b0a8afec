"""Whether an engine generates or pools, and how it pools."""

from typing import Annotated, Any, TypedDict

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, one_of


class PoolerConfig(TypedDict, total=False):
    """The keys of `pooler_config`."""

    task: str
    pooling_type: str
    seq_pooling_type: str
    tok_pooling_type: str
    normalize: bool
    use_activation: bool
    dimensions: int
    step_tag_id: int
    returned_token_ids: list[int]
    logit_mean: float
    logit_sigma: float


@argument_group
class PoolingArguments:
    """Pooling"""

    runner: Annotated[
        str,
        one_of("auto", "generate", "pooling"),
        "'generate' or 'pooling'. 'auto' pools only with an encoder or a classifier.",
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any] | None,
        checks.mapping,
        "Overrides the checkpoint's 'task', 'pooling_type', 'normalize' and the like.",
    ] = None
