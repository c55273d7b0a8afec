"""`stepgraph generate` and `stepgraph run-batch`: a batch job of any size."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stepgraph.cli.check import check_rows
from stepgraph.cli.engine_options import add_engine_options, engine_config, load
from stepgraph.cli.export import check_target, export_parquet
from stepgraph.cli.inputs.input_file import InputFile, input_of_arguments, open_input
from stepgraph.cli.inputs.row import Row
from stepgraph.cli.job import Job
from stepgraph.cli.job_options import add_job_options, job_options
from stepgraph.cli.job_settings import job_settings, limits_chats, quantized_activations
from stepgraph.cli.openai_results import check_openai_target, export_openai
from stepgraph.cli.output_file import open_output
from stepgraph.cli.progress import ProgressBar, Totals, counted, say
from stepgraph.cli.result_file import ResultFile, first_settings, has_outputs
from stepgraph.cli.row_requests import JobOptions
from stepgraph.config import EngineConfig

Export = Callable[[Path, Path], object]
"""Writes a finished job's results, from the first file, to the second in another format."""
_UNWRITTEN_SUFFIXES = (".csv", ".tsv", ".gz")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", help="complete prompts, or the rows of a file")
    add_engine_options(parser)
    parser.add_argument("prompts", nargs="*", default=[], metavar="PROMPT")
    parser.add_argument("-i", "--input", type=Path, help="else standard input")
    parser.add_argument("-o", "--output", type=Path, help="JSON Lines, or else a .parquet")
    add_job_options(parser)
    parser.set_defaults(run=_generate)

    parser = commands.add_parser("run-batch", help="answer a batch file in OpenAI's format")
    add_engine_options(parser, model_flag=True)
    parser.add_argument("-i", "--input-file", dest="input", type=Path, required=True)
    parser.add_argument("-o", "--output-file", dest="output", type=Path, required=True)
    parser.add_argument("--served-model-name", metavar="NAME", help="the model's, in the results")
    add_job_options(parser)
    parser.set_defaults(run=_run_batch)


def _generate(args: argparse.Namespace) -> int:
    if args.output and args.output.suffix.lower() == ".parquet":
        check_target(args.output)
        return _run(args, export_parquet)
    _refuse_suffixes(args.output, _UNWRITTEN_SUFFIXES, "JSON Lines or Parquet")
    return _run(args, None)


def _run_batch(args: argparse.Namespace) -> int:
    _refuse_suffixes(args.output, (".parquet", *_UNWRITTEN_SUFFIXES), "JSON Lines")
    check_openai_target(args.output)
    return _run(args, functools.partial(export_openai, model=args.served_model_name or args.model))


def _refuse_suffixes(output: Path | None, suffixes: tuple[str, ...], formats: str) -> None:
    if output and output.suffix.lower() in suffixes:
        raise ValueError(f"the output cannot be {output.suffix}: this command writes {formats}")


def _run(args: argparse.Namespace, export: Export | None) -> int:
    config = engine_config(args)
    options = job_options(args, config.seed)
    with _open_rows(args, options) as source:
        if args.check:
            return check_rows(source, config, options)
        path = _results_beside(args.output) if export else args.output
        totals = Totals()
        with (
            open_output(path, resume=args.resume or args.retry_failed) as output,
            _explaining_interrupts(totals, path, args.retry_failed),
        ):
            _run_rows(source, config, options, output, path, args.retry_failed, totals)
            if export and totals.rows:
                export(path, args.output)
    say(totals.summary())
    if totals.failures and path:
        say("correct the failed rows in place, and run the same command with --retry-failed")
    return 1 if totals.failures else 0


def _results_beside(target: Path) -> Path:
    """Where a job keeps its results if `target` has a format that cannot be appended to."""
    path = target.with_name(f"{target.name}.results.jsonl")
    if target.exists() and not target.is_file():
        raise ValueError(f"the output must be a file, and {target} is not one")
    if target.exists() and target.stat().st_size and not (path.exists() and path.stat().st_size):
        raise ValueError(f"{target} is not empty, and there is no {path} to resume; remove it")
    return path


def _run_rows(
    source: InputFile,
    config: EngineConfig,
    options: JobOptions,
    output: BinaryIO,
    path: Path | None,
    retry_failed: bool,
    totals: Totals,
) -> None:
    resumes = path is not None and path.is_file() and output.tell() > 0
    rows = _unless_empty(source.rows)
    if rows is None:
        if resumes:
            raise ValueError(f"cannot resume {path}: the input is shorter, and empty")
        return
    earlier = first_settings(output) if resumes else None
    if earlier is not None:
        options = dataclasses.replace(options, limits_chats=limits_chats(earlier))
        starts_over = retry_failed and not has_outputs(output)
        if config.quantize_activations is None and not starts_over:
            is_w8a8 = quantized_activations(earlier)
            config = dataclasses.replace(config, quantize_activations=is_w8a8)

    with contextlib.ExitStack() as stack:
        # The job's settings hash the weights, which downloads them. A new job loads the engine
        # first, so that an unsupported model is refused before that download.
        llm = None
        if config.quantize_activations is None or not resumes:
            llm = stack.enter_context(load(config))
            is_w8a8 = llm.executor.info.quantizes_activations
            config = dataclasses.replace(config, quantize_activations=is_w8a8)
        results = ResultFile(output, job_settings(config, options, source.format), totals)
        if resumes:
            rows = _unless_empty(results.resume(rows, retry_failed))
        totals.is_whole = True
        if rows is not None:
            llm = llm or stack.enter_context(load(config))
            num_done = totals.rows - totals.failures if retry_failed else totals.rows
            progress = ProgressBar(totals, source.total, num_done)
            stack.callback(progress.close)
            Job(llm, config, options, results, progress).run(rows)
    if path:
        results.drop_outdated_errors(path)


def _unless_empty(rows: Iterator[Row]) -> Iterator[Row] | None:
    first = next(rows, None)
    return None if first is None else itertools.chain([first], rows)


@contextlib.contextmanager
def _explaining_interrupts(totals: Totals, path: Path | None, retry_failed: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        saved = counted(totals.rows, "row") if totals.is_whole else "any earlier rows"
        if path and path.is_file():
            flag = "--retry-failed" if retry_failed else "--resume"
            say(f"interrupted, with {saved} saved in {path}; the same command with {flag} goes on")
        else:
            say("interrupted; only a job that writes to a file can be resumed")
        raise


def _open_rows(
    args: argparse.Namespace, options: JobOptions
) -> contextlib.AbstractContextManager[InputFile]:
    if prompts := getattr(args, "prompts", None):
        if args.input or args.format or args.encoding:
            raise ValueError("prompts as arguments cannot go with --input, --format or --encoding")
        for name in filter(os.path.isfile, prompts):
            say(f"{name!r} is taken as a prompt; --input reads a file")
        return contextlib.nullcontext(input_of_arguments(prompts))
    if args.input is None and sys.stdin.isatty():
        raise ValueError("give prompts as arguments, with --input, or on standard input")
    path = None if args.input == Path("-") else args.input
    if path and args.output and args.output.resolve() == path.resolve():
        raise ValueError("--input and --output are the same file")
    return open_input(path, args.format, args.encoding, options.columns.prompt_columns)
