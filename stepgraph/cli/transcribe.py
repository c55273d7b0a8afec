"""`stepgraph transcribe`: audio files of any length to text, JSON or subtitles."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from stepgraph.cli.engine_options import add_engine_options, engine_config, load
from stepgraph.cli.output_file import replacing
from stepgraph.cli.progress import counted, say
from stepgraph.transcription.outputs import Transcription

_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
_AUDIO_SUFFIXES = (
    *(".aif", ".aifc", ".aiff", ".au", ".caf", ".flac", ".mp2", ".mp3", ".oga", ".ogg", ".opus"),
    *(".rf64", ".sph", ".w64", ".wav"),
    # Unreadable, but to be reported and not skipped.
    *(".aac", ".amr", ".m4a", ".m4b", ".mka", ".mkv", ".mov", ".mp4", ".webm", ".wma"),
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("transcribe", help="turn audio files into text or subtitles")
    add_engine_options(parser)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="or a folder of them")
    parser.add_argument("-f", "--format", choices=_SUFFIXES, default="text")
    parser.add_argument(
        "-o",
        "--output-dir",
        type=Path,
        metavar="FOLDER",
        help="a file for each; else standard output",
    )
    parser.add_argument("--resume", action="store_true", help="skip files that have their output")
    parser.add_argument("--language", help="a code or an English name; by default it is detected")
    parser.add_argument("--task", choices=["transcribe", "translate"], default="transcribe")
    parser.add_argument("--prompt", help="names and spellings that the model should expect")
    parser.add_argument("--timestamps", action=argparse.BooleanOptionalAction)
    parser.add_argument("--punctuation", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--temperature",
        type=float,
        action="append",
        help="repeat it for the retries of a doubtful clip; by default 0, 0.2 and so on to 1",
    )
    parser.set_defaults(run=_transcribe)


def _transcribe(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    config = engine_config(args)
    files = _audio_files(args.files)
    names_files = len(files) > 1 or args.files[0].is_dir()
    targets: dict[Path, Path] = {}
    if args.output_dir:
        targets = _targets(files, args)
        files = list(targets)
    elif args.resume:
        raise ValueError("--resume needs --output-dir")
    elif len(files) > 1 and args.format in ("srt", "vtt"):
        raise ValueError("subtitles for several files need --output-dir")
    if not files:
        say("every file has its output already")
        return 0

    names = ("language", "task", "prompt", "timestamps", "punctuation", "temperature")
    num_failed = 0
    seconds = 0.0
    with contextlib.ExitStack() as stack:
        llm = stack.enter_context(load(config))
        results = llm.transcribe_unordered(files, **{name: getattr(args, name) for name in names})
        stack.enter_context(contextlib.closing(results))
        bar = stack.enter_context(
            tqdm(desc="Transcribing", total=len(files), unit=" files", delay=1)
        )
        to_write = results if targets else _in_order(results)
        for position, result in to_write:
            file = files[position]
            seconds += result.duration
            bar.update()
            if result.error is not None:
                num_failed += 1
                bar.write(f"stepgraph: {file}: {result.error}", file=sys.stderr)
                continue
            output = _formatted(result, file, args.format, names_files and not targets)
            if targets:
                with replacing(targets[file]) as target:
                    target.write(output)
            else:
                sys.stdout.buffer.write(output)
                sys.stdout.buffer.flush()
    say(f"{counted(len(files), 'file')}, {seconds / 60:,.1f} minutes, {num_failed:,} failed")
    return 1 if num_failed else 0


def _audio_files(given: list[Path]) -> list[Path]:
    """A folder stands for the audio files in it, at any depth."""
    files = []
    for path in given:
        if not path.is_dir():
            files.append(path)
            continue
        found = list(filter(_is_recording, path.rglob("*")))
        if not found:
            raise ValueError(f"{path} has no audio files")
        files += sorted(found)
    return list(dict.fromkeys(files))


def _is_recording(path: Path) -> bool:
    is_metadata = path.name.startswith("._")  # macOS puts one beside each file on a memory card
    return path.suffix.lower() in _AUDIO_SUFFIXES and not is_metadata and not path.is_dir()


def _targets(files: list[Path], args: argparse.Namespace) -> dict[Path, Path]:
    """Where each file that is still to be done goes. Their folders are made."""
    # From the arguments, so that new files in a folder move no target of a resumed job.
    root = os.path.commonpath([os.path.abspath(x if x.is_dir() else x.parent) for x in args.files])
    sources: dict[Path, Path] = {}  # by target
    for file in files:
        relative = Path(os.path.relpath(file, root))
        target = args.output_dir / relative.with_suffix(_SUFFIXES[args.format])
        if target in sources:
            raise ValueError(f"{sources[target]} and {file} would both be written to {target}")
        if target.exists() and not args.resume:
            raise ValueError(f"{target} exists; pass --resume, or remove it")
        sources[target] = file
    for parent in {target.parent for target in sources}:
        parent.mkdir(parents=True, exist_ok=True)
    return {file: target for target, file in sources.items() if not target.exists()}


def _in_order(results: Iterable[tuple[int, Transcription]]) -> Iterator[tuple[int, Transcription]]:
    early = {}
    following = 0
    for position, result in results:
        early[position] = result
        while following in early:
            yield following, early.pop(following)
            following += 1


def _formatted(result: Transcription, file: Path, format_name: str, names_file: bool) -> bytes:
    if format_name == "json":
        text = json.dumps({"file": str(file)} | result.to_dict(), ensure_ascii=False) + "\n"
        return text.encode(errors="backslashreplace")  # a file's name need not be UTF-8
    if format_name == "srt":
        return result.to_srt().encode()
    if format_name == "vtt":
        return result.to_vtt().encode()
    return (os.fsencode(file) + b": " if names_file else b"") + result.text.encode() + b"\n"
