"""The import path `vllm.utils`."""

from stepgraph.argument_parser import FlexibleArgumentParser
from stepgraph.request_ids import random_uuid

__all__ = ["FlexibleArgumentParser", "random_uuid"]
