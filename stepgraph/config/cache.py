"""The KV cache, and the device memory that an engine takes."""

from typing import Annotated

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, integer_in, number_in, one_of


@argument_group
class CacheArguments:
    """KV cache and memory"""

    kv_cache_dtype: Annotated[
        str,
        one_of("auto", "fp8", "fp8_e4m3"),
        "'auto' stores keys and values in the model's dtype, and 'fp8' in 8 bits.",
    ] = "auto"
    block_size: Annotated[int, integer_in(1, 4096), "Tokens in a block of the KV cache."] = 16
    gpu_memory_utilization: Annotated[
        float | None,
        number_in(0, 1, above=True),
        "The share of the whole GPU's memory to use; by default 90% of what is free.",
    ] = None
    kv_cache_memory_bytes: Annotated[
        int | None,
        integer_in(1, 2**50),
        "A fixed size for the KV cache, in bytes; by default from the memory that is left.",
    ] = None
    num_gpu_blocks_override: Annotated[
        int | None, integer_in(1), "A fixed size for the KV cache, in blocks."
    ] = None
    enable_prefix_caching: Annotated[
        bool, checks.flag, "Reuse the KV blocks of a prefix that an earlier request computed."
    ] = True
    enable_sleep_mode: Annotated[
        bool,
        checks.flag,
        "Allow `sleep` and `wake_up`, which give device memory back and take it again.",
    ] = False
