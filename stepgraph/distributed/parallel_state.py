"""The import path `vllm.distributed.parallel_state`."""

from stepgraph.cleanup import cleanup_dist_env_and_memory
from stepgraph.cleanup import release_memory as destroy_distributed_environment
from stepgraph.cleanup import release_memory as destroy_model_parallel

__all__ = [
    "cleanup_dist_env_and_memory",
    "destroy_distributed_environment",
    "destroy_model_parallel",
]
