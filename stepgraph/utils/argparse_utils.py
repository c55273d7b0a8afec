"""The import path `vllm.utils.argparse_utils`."""

from stepgraph.argument_parser import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
