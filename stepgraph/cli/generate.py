"""`stepgraph generate`: a batch job of any size."""

import argparse
import contextlib
import dataclasses
import difflib
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepgraph.cli.engine_options import add_engine_options, engine_config, json_object, load
from stepgraph.cli.job_settings import job_settings
from stepgraph.cli.prompt_file import Line, lines_of_arguments, read_lines
from stepgraph.cli.result_file import ResultFile, describe, open_output
from stepgraph.config import checks
from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stepgraph.llm import LLM

_SAMPLING_FLAGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "n": int,
    "seed": int,
    "logprobs": int,
}
_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_LINE_KEYS = [*_FIELDS, *_PROMPT_KEYS, "cache_salt", "tools"]
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".txt": "text"}


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("generate", help="complete prompts, and write JSON Lines")
    add_engine_options(parser)
    parser.add_argument("prompts", nargs="*", default=[], metavar="PROMPT")
    parser.add_argument("-i", "--input", type=Path, help="a prompt a line; else standard input")
    parser.add_argument("-o", "--output", type=Path, help="else standard output")
    parser.add_argument("--resume", action="store_true", help="skip what --output already holds")
    parser.add_argument("--format", choices=["text", "jsonl"], help="else by name or first line")
    parser.add_argument("--encoding", help="of the input; UTF-8, -16 and -32 are detected")
    parser.add_argument("--chat", action="store_true", help="a prompt is a user's chat message")
    group = parser.add_argument_group("sampling")
    for name, kind in _SAMPLING_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind)
    group.add_argument("--stop", action="append", metavar="TEXT")
    group.add_argument(
        "--sampling", type=json_object, default={}, metavar="JSON", help="other SamplingParams"
    )
    parser.set_defaults(run=_generate)


def _generate(args: argparse.Namespace) -> int:
    config = engine_config(args)
    flags = {name: getattr(args, name) for name in (*_SAMPLING_FLAGS, "stop")}
    set_flags = {name: value for name, value in flags.items() if value is not None}
    sampling = args.sampling | set_flags
    _sampling_params({"max_tokens": None} | sampling)  # refuse a bad option before the model loads
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(_open_prompts(args))
        output = stack.enter_context(open_output(args.output, args.resume))
        resumes = args.resume and output.tell() > 0
        head = list(itertools.islice(lines, 1))  # the first line may decide the format
        if not head:
            if resumes:
                raise ValueError(f"cannot resume {args.output}: the input is shorter, and empty")
            return 0
        # The job's settings hash the weights, which downloads them. A new job loads the engine
        # first, so that an unsupported model is refused before that download.
        llm = None if resumes else stack.enter_context(load(config))
        settings = job_settings(config, sampling, chat=args.chat, is_json=head[0].is_json)
        results = ResultFile(output, settings)
        pending: Iterator[Line] = itertools.chain(head, lines)
        if resumes:
            pending = results.resume(pending)
        first_pending = next(pending, None)
        if first_pending is not None:
            llm = llm or stack.enter_context(load(config))
            job = _Job(llm, results, sampling, chat=args.chat, seed=config.seed)
            job.run(itertools.chain([first_pending], pending))
    if results.failures:
        print(f"stepgraph: {results.failures} of the prompts failed", file=sys.stderr)
    return 1 if results.failures else 0


@contextlib.contextmanager
def _open_prompts(args: argparse.Namespace) -> Iterator[Iterator[Line]]:
    if args.prompts:
        if args.input or args.format or args.encoding:
            raise ValueError("prompts as arguments cannot go with --input, --format or --encoding")
        for name in filter(os.path.isfile, args.prompts):
            print(
                f"stepgraph: {name!r} is taken as a prompt; --input reads a file", file=sys.stderr
            )
        yield lines_of_arguments(args.prompts)
        return
    piped = args.input in (None, Path("-"))
    if args.input is None and sys.stdin.isatty():
        raise ValueError("give prompts as arguments, with --input, or on standard input")
    if not piped and args.output and args.output.resolve() == args.input.resolve():
        raise ValueError("--input and --output are the same file")
    try:
        "".encode(args.encoding or "utf-8")
    except LookupError as error:
        raise ValueError(f"--encoding: {error}") from None
    input_format = args.format
    if not input_format and not piped:
        input_format = _SUFFIXES.get(args.input.suffix.lower())
    is_json = (input_format == "jsonl") if input_format else None
    source = sys.stdin.fileno() if piped else args.input
    with open(source, "rb", closefd=not piped) as file:
        yield read_lines(file, is_json, args.encoding)


class _Job:
    """Feeds a batch job's lines to the engine. Owns the lines that have no result yet."""

    def __init__(
        self, llm: "LLM", results: ResultFile, sampling: dict[str, Any], chat: bool, seed: int
    ) -> None:
        self._llm = llm
        self._results = results
        self._chat = chat
        self._seed = seed
        self._sampling = vars(llm.get_default_sampling_params()) | sampling
        _sampling_params(self._sampling)  # check the options together with the model's defaults
        self._running: dict[int, tuple[Line, dict[str, Any]]] = {}
        """By order of submission: the line, and the "id" and "extra" that its result repeats."""

    def run(self, lines: Iterable[Line]) -> None:
        from tqdm import tqdm

        with tqdm(desc="Generating", unit=" prompts") as self._progress_bar:
            for position, output in self._llm.generate_unordered(self._requests(lines)):
                line, label = self._running.pop(position)
                if isinstance(output, ValueError):
                    self._report(line, label | {"error": str(output)})
                else:
                    self._report(line, label | describe(output))

    def _requests(self, lines: Iterable[Line]) -> Iterator[tuple[Any, SamplingParams]]:
        positions = itertools.count()
        for line in lines:
            label: dict[str, Any] = {}
            try:
                fields = line.fields()
                label = {"id": fields.pop("id")} if "id" in fields else {}
                user_columns = [name for name in fields if _is_user_column(name)]
                if user_columns:
                    label["extra"] = {name: fields.pop(name) for name in user_columns}
                request = self._request(fields, line.index)
            except ValueError as error:
                self._report(line, label | {"error": str(error)})
            else:
                self._running[next(positions)] = line, label
                yield request

    def _request(self, fields: dict[str, Any], index: int) -> tuple[Any, SamplingParams]:
        # A table's empty cell is null, and its column of whole numbers then holds floats.
        fields = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }
        prompt = {key: fields.pop(key) for key in _PROMPT_KEYS if key in fields}
        salt = fields.pop("cache_salt", None)
        tools = fields.pop("tools", None)
        if len(prompt) != 1:
            raise ValueError(f"it needs exactly one of {', '.join(_PROMPT_KEYS)}")
        params = _sampling_params(self._sampling | fields)
        if params.seed is None:  # by index, so that resuming does not change what is sampled
            digest = hashlib.sha256(f"{self._seed} {index}".encode()).digest()
            params.seed = int.from_bytes(digest[:7])
        if self._chat and "prompt" in prompt:
            prompt = {"messages": [{"role": "user", "content": prompt["prompt"]}]}
        if "messages" in prompt:
            prompt = self._llm.chat_renderer.render_tokenized(prompt["messages"], {"tools": tools})
        elif tools:
            raise ValueError("tools need messages, or --chat")
        return prompt | {"cache_salt": salt}, params

    def _report(self, line: Line, fields: dict[str, Any]) -> None:
        if "error" in fields:
            self._progress_bar.write(f"line {line.number}: {fields['error']}", file=sys.stderr)
        self._results.write(line, fields)
        self._progress_bar.update()


@functools.lru_cache(256)
def _is_user_column(name: str) -> bool:
    """Whether a key is the user's own: neither one of our fields nor a likely typo of one."""
    return not difflib.get_close_matches(name, _LINE_KEYS, cutoff=0.82)


def _sampling_params(fields: dict[str, Any]) -> SamplingParams:
    unknown = fields.keys() - set(_FIELDS)
    if unknown:
        name = unknown.pop()
        known = checks.nearest(name, _LINE_KEYS)
        raise ValueError(f"{name!r} is not a field; {known}")
    return SamplingParams(**fields)
