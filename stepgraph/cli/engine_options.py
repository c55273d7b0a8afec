"""The options of every command that loads a model."""

import argparse
from typing import TYPE_CHECKING

import stepgraph
from stepgraph.cli.model_class import register_model_class
from stepgraph.config import EngineConfig
from stepgraph.config.flags import json_object

if TYPE_CHECKING:
    from stepgraph.llm import LLM

_FLAGS = (
    "dtype",
    "quantization",
    "quantize_activations",
    "max_model_len",
    "load_format",
    "enforce_eager",
    "skip_tokenizer_init",
    "trust_remote_code",
)


def add_engine_options(parser: argparse.ArgumentParser, model_flag: bool = False) -> None:
    """With `model_flag` the model is `--model MODEL`, as in vLLM's `run-batch`."""
    model_help = "a Hugging Face name or a folder"
    if model_flag:
        parser.add_argument("--model", required=True, help=model_help)
    else:
        parser.add_argument("model", metavar="MODEL", help=model_help)
    group = parser.add_argument_group("engine")
    group.add_argument("--dtype", help="bfloat16, float16 or float32")
    group.add_argument("--quantization", help="'fp8' quantizes the weights while loading")
    group.add_argument(
        "--quantize-activations",
        action=argparse.BooleanOptionalAction,
        help="W8A8 or weight-only; by default the scheme decides",
    )
    group.add_argument("--max-model-len", type=int, metavar="TOKENS")
    group.add_argument("--load-format", help="'dummy' runs on random weights")
    group.add_argument(
        "--model-class", metavar="FILE[:CLASS]", help="your own class, from a file or a module"
    )
    group.add_argument("--enforce-eager", action=argparse.BooleanOptionalAction)
    group.add_argument("--skip-tokenizer-init", action=argparse.BooleanOptionalAction)
    group.add_argument("--trust-remote-code", action="store_true", default=None)
    group.add_argument(
        "--engine", type=json_object, default={}, metavar="JSON", help="other arguments of LLM"
    )


def engine_config(args: argparse.Namespace) -> EngineConfig:
    flags = {name: getattr(args, name) for name in ("model", *_FLAGS)}
    set_flags = {name: value for name, value in flags.items() if value is not None}
    try:
        config = EngineConfig.from_arguments(args.engine | set_flags)
    except TypeError as error:
        raise ValueError(f"--engine: {error}") from None
    if args.model_class:
        register_model_class(args.model_class, config)
    return config


def load(config: EngineConfig) -> "LLM":
    return stepgraph.LLM(**vars(config))
