"""A command-line flag for each argument of `LLM`, spelled as in vLLM's commands."""

import argparse
import json
import re
import typing
from collections.abc import Mapping
from typing import Any

from stepgraph.config import vllm_arguments
from stepgraph.config.engine import EngineConfig
from stepgraph.config.fields import declarations

_SHORT_FLAGS = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "compilation_config": "-cc",
    "speculative_config": "-sc",
    "attention_config": "-ac",
    "optimization_level": "-O",
    "decode_context_parallel_size": "-dcp",
    "prefill_context_parallel_size": "-pcp",
}
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")


def add_engine_flags(
    parser: argparse.ArgumentParser, title: str, defaults: Mapping[str, Any]
) -> list[str]:
    """Add the flags that `parser` lacks. Returns the names of the arguments that it had none for.

    The help shows one spelling of each of our own arguments, and none of vLLM's others.
    """
    group = parser.add_argument_group(title)
    taken = parser._option_string_actions  # argparse has no public way to ask
    arguments = [
        (x.name, x.type, x.description.replace("%", "%%")) for x in declarations(EngineConfig)
    ]
    arguments += [(name, kind, argparse.SUPPRESS) for name, kind in vllm_arguments.TYPES.items()]
    added = []
    for name, kind, help_text in arguments:
        parsing = {"dest": name, **_parsing(name, kind)}
        dashed = "--" + name.replace("_", "-")
        short = [_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
        if dashed not in taken:
            flags = [flag for flag in (dashed, *short) if flag not in taken]
            group.add_argument(*flags, default=defaults.get(name), help=help_text, **parsing)
            added.append(name)
        hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if others := [flag for flag in (f"--{name}", *short) if flag not in taken]:
            group.add_argument(*others, **parsing, **hidden)
        if f"--no-{name}" in taken and f"--no_{name}" not in taken:
            group.add_argument(f"--no_{name}", dest=name, action="store_false", **hidden)
    return added


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None


def json_object(text: str) -> dict[str, Any]:
    value = json_value(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("not a JSON object")
    return value


def size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768, and so with m, g and t. "auto" is -1."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text):
        number, unit = match.groups()
        base = 1024 if unit.isupper() else 1000
        return round(float(number) * base ** ("kmgt".index(unit.lower()) + 1))
    return -1 if text == "auto" else int(text)


def _parsing(name: str, kind: Any) -> dict[str, Any]:
    if name == "hf_token":  # without a value: the token that the user logged in with
        return {"nargs": "?", "const": True, "metavar": "TOKEN"}
    if name == "logits_processors":
        return {"nargs": "+", "metavar": "MODULE:CLASS"}
    if name in _SIZES:
        return {"type": size, "metavar": "INT"}
    if name in vllm_arguments.TYPES and typing.get_origin(kind) is list:
        return {"type": typing.get_args(kind)[0], "nargs": "+"}
    if type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind in (int, float, str):
        return {"type": kind, "metavar": kind.__name__.upper()}
    return {"type": json_value, "metavar": "JSON"}
