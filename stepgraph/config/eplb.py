"""Expert-parallel load balancing (EPLB): how often experts move, and how."""

import dataclasses
from typing import Annotated

from stepgraph.config import checks
from stepgraph.config.fields import check_fields, documented, integer_in, one_of

_MAX_INTERVALS_PER_WINDOW = 1024
"""The host keeps a copy of the counters for each interval that a window spans."""


@documented
@dataclasses.dataclass(kw_only=True)
class EPLBConfig:
    """How experts are balanced among the ranks. docs/parallelism.md explains it."""

    window_size: Annotated[
        int, integer_in(1), "How many of the latest steps an expert's load is summed over."
    ] = 1000
    step_interval: Annotated[int, integer_in(1), "Steps from one rebalancing to the next."] = 3000
    num_redundant_experts: Annotated[
        int, integer_in(0), "How many more copies of its hot experts a layer has, over all ranks."
    ] = 0
    use_async: Annotated[
        bool, checks.flag, "Move weights while steps go on, through the host. If not, steps wait."
    ] = True
    communicator: Annotated[
        str | None,
        one_of("torch_gloo", "torch_nccl"),
        "'torch_gloo' or 'torch_nccl'; by default NCCL if use_async is off and the ranks have it.",
    ] = None
    policy: Annotated[str, one_of("default"), "How experts are placed. There is one."] = "default"
    log_balancedness: Annotated[
        bool, checks.flag, "Log the balancedness. Each line waits for the device."
    ] = False
    log_balancedness_interval: Annotated[
        int, integer_in(1), "Steps from one line of log_balancedness to the next."
    ] = 1

    def __post_init__(self) -> None:
        check_fields(self)
        if self.use_async and self.communicator == "torch_nccl":
            raise ValueError(
                'eplb_config\'s communicator "torch_nccl" needs use_async=False: beside a '
                "step's collectives, NCCL's sends can deadlock"
            )
        if self.log_balancedness_interval != 1 and not self.log_balancedness:
            raise ValueError("eplb_config's log_balancedness_interval needs log_balancedness=True")
        if self.window_size > _MAX_INTERVALS_PER_WINDOW * self.step_interval:
            raise ValueError(
                f"eplb_config's window_size can be at most {_MAX_INTERVALS_PER_WINDOW} times its "
                "step_interval"
            )
