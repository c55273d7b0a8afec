"""The flags of `stepgraph bench`, which are those of vLLM's commands of the same names."""

import argparse
import math
from collections.abc import Callable, Mapping
from typing import Any

from stepgraph.cli.engine_options import add_engine_options
from stepgraph.config.flags import add_engine_flags, json_object

DATASET_FLAGS = {
    "random": {
        "--input-len": "input_len",
        "--output-len": "output_len",
        "--prefix-len": "prefix_len",
        "--random-range-ratio": "range_ratio",
    },
    "sharegpt": {
        "--dataset-path": "path",
        "--output-len": "output_len",
        "--no-oversample": "no_oversample",
    },
    "prefix_repetition": {
        "--prefix-repetition-prefix-len": "prefix_len",
        "--prefix-repetition-suffix-len": "suffix_len",
        "--prefix-repetition-num-prefixes": "num_prefixes",
        "--prefix-repetition-output-len": "output_len",
    },
}
"""By dataset: the flags that it takes, each with the argument of its class."""

_REFUSED_BY_BOTH = {"--profiler-config": "--profile FILE names the trace"}
_REFUSED_BY_LATENCY = {"--use-beam-search": "only sampling is timed"}
_REFUSED_BY_THROUGHPUT = {
    "--async-engine": "`stepgraph bench serve` times the async engine",
    "--prequeue-requests": "the time always includes checking and queueing the requests",
    "--hf-max-batch-size --hf-enable-torch-compile": "only stepgraph's engine is timed",
    "--hf-subset --hf-split --hf-name --custom-output-len --enable-multimodal-chat "
    "--random-batch-size --no-reranker --asr-min-audio-len-sec --asr-max-audio-len-sec "
    "--random-mm-base-items-per-request --random-mm-num-mm-items-range-ratio "
    "--random-mm-limit-mm-per-prompt --random-mm-bucket-config": (
        f"it is for a dataset other than {', '.join(DATASET_FLAGS)}"
    ),
}


def add_latency_options(parser: argparse.ArgumentParser) -> None:
    for flag, low, default, meaning in (
        ("--input-len", 1, 32, "tokens in a prompt"),
        ("--output-len", 1, 128, "tokens in a completion"),
        ("--batch-size", 1, 8, "prompts in the batch"),
        ("--num-iters-warmup", 0, 10, "untimed batches"),
        ("--num-iters", 1, 30, "timed batches"),
    ):
        help_text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=_at_least(low), default=default, metavar="N", help=help_text)
    _add_shared_options(parser)
    _refuse(parser, _REFUSED_BY_LATENCY)


def add_throughput_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", choices=["stepgraph", "vllm"], help="both mean stepgraph's LLM.generate"
    )
    parser.add_argument(
        "--num-prompts", type=_at_least(1), default=1000, metavar="N", help="(default: 1000)"
    )
    parser.add_argument(
        "--num-warmups", type=_at_least(0), default=0, metavar="N", help="untimed prompts"
    )
    parser.add_argument(
        "--lora-assignment", choices=["random", "round-robin"], help="(default: random)"
    )
    _add_dataset_options(parser.add_argument_group("dataset"))
    _add_shared_options(parser)
    _refuse(parser, _REFUSED_BY_THROUGHPUT)


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face name or a folder, for its tokenizer")
    add("--served-model-name", metavar="NAME", help="what requests call it (default: --model)")
    add("--tokenizer", metavar="NAME", help="(default: that of --model)")
    add("--trust-remote-code", action="store_true")
    add("--base-url", metavar="URL", help="in place of --host and --port")
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=_at_least(1), default=8000, help="(default: %(default)s)")
    add("--backend", choices=["openai", "vllm", "openai-chat"], help="(default: completions)")
    add("--endpoint", metavar="PATH", help="(default: OpenAI's, for the back end)")
    add("--num-prompts", type=_at_least(1), default=1000, metavar="N", help="(default: 1000)")
    add("--num-warmups", type=_at_least(0), default=1, metavar="N", help="(default: 1)")
    add("--max-concurrency", type=_at_least(1), metavar="N", help="clients (default: no limit)")
    add("--request-rate", type=float, default=math.inf, metavar="PER_SECOND", help="(default: inf)")
    add("--temperature", type=float, help="(default: the server's)")
    add("--extra-body", type=json_object, default={}, metavar="JSON", help="more request fields")
    add("--seed", type=int, default=0, help="for the prompts and their arrivals (default: 0)")
    add("--ignore-eos", action="store_true", help=argparse.SUPPRESS)  # it is always on
    add("--output-json", "--result-filename", metavar="FILE", help="save the results")
    _add_dataset_options(parser.add_argument_group("dataset"))


def flag_value(args: argparse.Namespace, flag: str) -> Any:
    return getattr(args, flag.removeprefix("--").replace("-", "_"))


def engine_flag_values(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `LLM` that were given by the flags which only these commands have."""
    values = {name: getattr(args, name) for name in args.engine_flags}
    return {name: value for name, value in values.items() if value is not None}


def _add_dataset_options(group: Any) -> None:
    group.add_argument(
        "--dataset-name",
        choices=list(DATASET_FLAGS),
        help="(default: sharegpt with --dataset-path, and else random)",
    )
    group.add_argument("--dataset-path", "--dataset", metavar="FILE", help="ShareGPT's JSON")
    group.add_argument(
        "--no-oversample",
        action="store_true",
        default=None,
        help="run fewer prompts than --num-prompts rather than repeat any",
    )
    for flags, low, meaning in (
        ("--input-len --random-input-len", 1, "tokens after the prefix (default: 1024)"),
        ("--output-len --random-output-len", 1, "(default: 128, or that of ShareGPT's answer)"),
        ("--prefix-len --random-prefix-len", 0, "tokens that all prompts share (default: 0)"),
        ("--prefix-repetition-prefix-len", 1, "(default: 256)"),
        ("--prefix-repetition-suffix-len", 1, "(default: 256)"),
        ("--prefix-repetition-num-prefixes", 1, "(default: 10)"),
        ("--prefix-repetition-output-len", 1, "(default: 128)"),
    ):
        group.add_argument(*flags.split(), type=_at_least(low), metavar="N", help=meaning)
    group.add_argument(
        "--random-range-ratio",
        type=_range_ratio,
        metavar="RATIO",
        help='how far lengths vary either way: 0.2, or {"input": 0.2, "output": 0.5}',
    )


def _add_shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n", type=_at_least(1), default=1, help="completions of each prompt")
    parser.add_argument("--disable-detokenize", action="store_true", help="make no text")
    parser.add_argument(
        "--lora-path", action="append", default=[], metavar="PATH", help="an adapter; may repeat"
    )
    parser.add_argument("--output-json", metavar="FILE", help="save the results")
    parser.add_argument(
        "--profile",
        nargs="?",
        const="stepgraph-trace.json",
        metavar="FILE",
        help="trace one more, untimed run for Perfetto (default: %(const)s)",
    )
    add_engine_options(parser, model_flag=True)
    _refuse(parser, _REFUSED_BY_BOTH)
    parser.set_defaults(engine_flags=add_engine_flags(parser, "other arguments of LLM", {}))


def _refuse(parser: argparse.ArgumentParser, reasons: Mapping[str, str]) -> None:
    for flags, reason in reasons.items():
        parser.add_argument(
            *flags.split(),
            action=_Refusal,
            nargs="?",
            const=reason,
            default=argparse.SUPPRESS,
            help=argparse.SUPPRESS,
        )


class _Refusal(argparse.Action):
    """For a flag of vLLM's that cannot be honoured. `const` is the reason."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: Any, value: Any, flag: str | None = None
    ) -> None:
        parser.exit(2, f"stepgraph: {flag} is not supported: {self.const}\n")


def _at_least(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"must be at least {low}, not {text}")
        return int(text)

    return integer


def _range_ratio(text: str) -> tuple[float, float]:
    """Of the input and of the output."""
    if text.lstrip().startswith("{"):
        ratios = json_object(text)
    else:
        ratios = dict.fromkeys(("input", "output"), float(text))
    if ratios.keys() != {"input", "output"}:
        raise argparse.ArgumentTypeError('must have just the keys "input" and "output"')
    if not all(isinstance(x, int | float) and 0 <= x < 1 for x in ratios.values()):
        raise argparse.ArgumentTypeError(f"must be at least 0 and below 1, not {text}")
    return ratios["input"], ratios["output"]
