"""How long a request may be, and how much one step may hold."""

from typing import Annotated

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, integer_in

MAX_NUM_SEQS = 8192
MAX_BATCHED_TOKENS = 2**20


@argument_group
class SchedulerArguments:
    """Scheduler"""

    max_model_len: Annotated[
        int | None,
        integer_in(2),
        "The most tokens of a prompt and its output together; by default the model's limit.",
    ] = None
    max_num_seqs: Annotated[
        int | None,
        integer_in(1, MAX_NUM_SEQS),
        "The most sequences that run at once; by default chosen for the device.",
    ] = None
    max_num_batched_tokens: Annotated[
        int | None,
        integer_in(1, MAX_BATCHED_TOKENS),
        "The most tokens in a step; by default chosen for the device and the model.",
    ] = None
    enable_chunked_prefill: Annotated[
        bool, checks.flag, "Let a prompt be split over several steps."
    ] = True
    disable_log_stats: Annotated[
        bool, checks.flag, "False logs a summary of each call, at level INFO."
    ] = True
