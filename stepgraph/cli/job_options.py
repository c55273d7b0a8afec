"""The options that `generate` and `run-batch` share: how rows are read, sampled and resumed."""

import argparse
import json
from pathlib import Path
from typing import Any

from stepgraph.cli.columns import Columns
from stepgraph.cli.inputs.input_file import FORMATS
from stepgraph.cli.prompt_template import PromptTemplate
from stepgraph.cli.row_requests import JobOptions, sampling_params
from stepgraph.config.flags import json_object

_SAMPLING_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "n": int,
    "seed": int,
    "logprobs": int,
}


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--check", action="store_true", help="report every bad row, and load no weights")
    add("--resume", action="store_true", help="skip the rows that have a result or an error")
    add("--retry-failed", action="store_true", help="resume, and run the rows with an error too")

    add = parser.add_argument_group("input").add_argument
    add("--format", choices=FORMATS, help="else by the file's name or start")
    add("--encoding", help="UTF-8, -16 and -32 are detected")
    add("--column", metavar="NAME", help="the column that holds the prompt")
    add("--template", metavar="TEXT", help="a prompt in which {name} stands for a column")
    add("--chat", action="store_true", help="a prompt is a user's chat message")
    add("--system", metavar="TEXT", help="a system message; implies --chat")
    add("--keep-column", action="append", metavar="NAME", help="yours, though named like a field")

    add = parser.add_argument_group("sampling").add_argument
    for name, kind in _SAMPLING_FLAGS.items():
        add(f"--{name.replace('_', '-')}", type=kind)
    add("--stop", action="append", metavar="TEXT")
    add("--json-schema", type=Path, metavar="FILE", help="the schema that answers must follow")
    add("--sampling", type=json_object, default={}, metavar="JSON", help="other SamplingParams")


def job_options(args: argparse.Namespace, seed: int) -> JobOptions:
    if args.column is not None and args.template is not None:
        raise ValueError("--column and --template both make the prompt; pass one")
    if args.column == "":
        raise ValueError("--column needs a name")
    columns = Columns(
        prompt_column=args.column,
        template=None if args.template is None else PromptTemplate(args.template),
        kept=args.keep_column or (),
        chat=args.chat or args.system is not None,
        system=args.system,
    )
    flags = {name: getattr(args, name) for name in (*_SAMPLING_FLAGS, "stop")}
    if args.json_schema:
        flags["structured_outputs"] = {"json": _read_schema(args.json_schema)}
    sampling = args.sampling | {name: value for name, value in flags.items() if value is not None}
    sampling_params({"max_tokens": None} | sampling)  # refuse a bad option before the model loads
    return JobOptions(columns, sampling, seed, args.model_class)


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--json-schema: {path} is not JSON: {error}") from None
