"""`EngineArgs`: the arguments of `LLM` as one object, which a command line can fill."""

import argparse
import dataclasses
from typing import Any, Self, TypeVar

from stepgraph.config import EngineConfig, vllm_arguments
from stepgraph.config.fields import declarations, with_hints
from stepgraph.config.flags import add_engine_flags

__all__ = ["AsyncEngineArgs", "EngineArgs"]

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)


def _fields() -> list[tuple[str, Any, Any]]:
    fields = []
    for name, kind, _, _, default in declarations(EngineConfig):
        # None leaves batch_invariant to VLLM_BATCH_INVARIANT.
        if default in (dataclasses.MISSING, ()) or name == "batch_invariant":
            default = None
        field = dataclasses.field(default=default, kw_only=name != "model", repr=name != "hf_token")
        fields.append((name, kind, field))
    for name, kind in vllm_arguments.TYPES.items():
        fields.append((name, kind, dataclasses.field(default=None, kw_only=True, repr=False)))
    return fields


_Fields: Any = dataclasses.make_dataclass("_Fields", _fields())
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(_Fields)}


@with_hints
class EngineArgs(_Fields):
    """A dataclass of `LLM`'s arguments, vLLM's others included. None means the default.

    Fields may be changed at any time. `create_engine_config` checks them.
    """

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """Give `parser` a flag for each field, except where it has one of that name already."""
        add_engine_flags(parser, "engine", _DEFAULTS)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Take the fields from `args`, and ignore its other attributes."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(args, name) for name in names if hasattr(args, name)})

    def create_engine_config(self, usage_context: object = None) -> EngineConfig:
        """Check the fields. `usage_context` is for vLLM's usage statistics, and has no effect."""
        return EngineConfig.from_arguments({name: getattr(self, name) for name in _DEFAULTS})


class AsyncEngineArgs(EngineArgs):
    """The arguments of `AsyncLLM`, which are those of `LLM`."""
