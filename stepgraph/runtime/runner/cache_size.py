"""Dividing the memory that is left between the KV cache's blocks and recurrent state."""

from stepgraph.config import EngineConfig
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.cache.recurrent import MIN_ENTRIES, entries_to_run
from stepgraph.runtime.runner.memory_budget import MemoryBudget, gib

RECURRENT_STATE = "recurrent state"
"""Its name in `MemoryBudget.usage`."""

_CPU_CACHE_BYTES = 4 * 2**30
_MAX_EMPTY_BLOCKS = 2**20
"""Blocks without attention layers cost only the host's lists."""
_SPARE_ENTRIES = 16
_MAX_SNAPSHOTS_PER_SEQUENCE = 7
_MAX_SPARE_ENTRIES = 256


def count_state_entries(budget: MemoryBudget, config: EngineConfig, cache: KVCache) -> int:
    """Twice what running requests can fill, in half of the memory or what blocks leave of it.

    More snapshots than that may fill a quarter, so that more chats find their last turn's.
    """
    assert cache.states
    entry_bytes = cache.states.entry_bytes
    max_num_seqs = cache.config.limits.max_num_seqs
    if config.enable_prefix_caching:
        wanted = 2 * max_num_seqs + _SPARE_ENTRIES
        most = (1 + _MAX_SNAPSHOTS_PER_SEQUENCE) * max_num_seqs + _MAX_SPARE_ENTRIES
    else:
        wanted = entries_to_run(max_num_seqs)
        most = wanted
    if not entry_bytes:  # a pipeline stage without recurrent layers
        return wanted

    available = _requested_bytes(budget, config.kv_cache_memory_bytes) or _available_bytes(budget)
    if config.num_gpu_blocks_override:
        room = available - config.num_gpu_blocks_override * cache.block_bytes
    else:
        left_by_blocks = available - _max_useful_blocks(cache) * cache.block_bytes
        room = min(max(available // 2, left_by_blocks), available - cache.block_bytes)
        wanted = max(wanted, min(most, available // 4 // entry_bytes))
    least = MIN_ENTRIES * entry_bytes + cache.block_bytes
    if available >= least:
        return max(MIN_ENTRIES, min(wanted, room // entry_bytes))
    if config.kv_cache_memory_bytes:
        raise ValueError(
            f"kv_cache_memory_bytes must be at least {least}: {MIN_ENTRIES} recurrent states and "
            "a block"
        )
    raise _out_of_memory(budget)


def count_blocks(budget: MemoryBudget, config: EngineConfig, cache: KVCache) -> int:
    """What the config asks for, or else what fits. Recurrent state has been charged by now."""
    block_bytes = cache.block_bytes
    if not block_bytes:
        return config.num_gpu_blocks_override or _max_useful_blocks(cache)
    if config.num_gpu_blocks_override:
        _requested_bytes(budget, config.num_gpu_blocks_override * block_bytes)
        return config.num_gpu_blocks_override
    if requested := _requested_bytes(budget, config.kv_cache_memory_bytes):
        if requested < block_bytes:
            raise ValueError(f"kv_cache_memory_bytes must be at least a block: {block_bytes}")
        return (requested - budget.usage.get(RECURRENT_STATE, 0)) // block_bytes

    available = _available_bytes(budget)
    if available < block_bytes:
        raise _out_of_memory(budget)
    return min(available // block_bytes, _max_useful_blocks(cache))


def _max_useful_blocks(cache: KVCache) -> int:
    """Twice what running requests can fill, so that the prefix cache has room too."""
    limits = cache.config.limits
    per_sequence = max(1, cache.config.peak_blocks(limits.max_model_len))
    wanted = 2 * limits.max_num_seqs * per_sequence
    return wanted if cache.block_bytes else max(per_sequence, min(wanted, _MAX_EMPTY_BLOCKS))


def _requested_bytes(budget: MemoryBudget, requested: int | None) -> int | None:
    if requested and requested > budget.device_bytes:
        raise ValueError(
            f"the KV cache would take {gib(requested)}, and {budget.device} has "
            f"{gib(budget.device_bytes)}; lower kv_cache_memory_bytes or num_gpu_blocks_override"
        )
    return requested


def _available_bytes(budget: MemoryBudget) -> int:
    if budget.device.type == "cuda":
        return budget.remaining
    return min(budget.remaining, _CPU_CACHE_BYTES)


def _out_of_memory(budget: MemoryBudget) -> ValueError:
    used = ", ".join(f"{name} {gib(size)}" for name, size in budget.usage.items())
    return ValueError(
        f"no memory is left for the KV cache in a budget of {gib(budget.total)} ({used}); "
        "raise gpu_memory_utilization, or lower max_num_seqs or max_num_batched_tokens"
    )
