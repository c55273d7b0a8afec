"""Checksums of the files that a model and its tokenizer are loaded from."""

import functools
import json
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from stepgraph.cli.progress import with_progress
from stepgraph.config import EngineConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.identity import computation_fields
from stepgraph.models.quantization.schemes import read_config_with_quantization

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "vocab.json", "merges.txt", "vocab.txt")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_CHUNK_BYTES = 2**24
_THREADS = 16


def model_checksums(config: EngineConfig) -> dict[str, str]:
    """Checksums of the files' contents, so moving a model's folder does not change them."""
    checkpoint = Checkpoint(config.model, config.revision, config.hub_access)
    fields = read_config_with_quantization(checkpoint, config.quantization)
    # These two do not change a forward pass, but the engine takes its defaults from them.
    defaults = [fields.get("eos_token_id"), fields.get("dtype") or fields.get("torch_dtype")]
    checksums = {
        "config": _json_checksum([computation_fields(fields), defaults]),
        "generation_config": _json_checksum(_generation_config(checkpoint, config)),
    }
    if config.load_format != "dummy":
        checksums["weights"] = _files_checksum(checkpoint.weight_files(config.load_format))
    if not config.skip_tokenizer_init:
        checksums["tokenizer"] = _tokenizer_checksum(checkpoint, config)
    if "vision_config" in fields:
        checksums["processor"] = _files_checksum(_existing(checkpoint, _PROCESSOR_FILES))
    return checksums


def _generation_config(checkpoint: Checkpoint, config: EngineConfig) -> dict[str, Any]:
    if config.generation_config not in ("auto", "vllm"):
        checkpoint = Checkpoint(config.generation_config)
        if not checkpoint.folder:
            return {}  # the engine refuses it
    fields = checkpoint.read_json("generation_config.json") or {}
    notes = ("transformers_version", "_from_model_config")
    return {name: value for name, value in fields.items() if name not in notes}


def _tokenizer_checksum(checkpoint: Checkpoint, config: EngineConfig) -> str:
    if config.tokenizer or config.tokenizer_revision:
        checkpoint = Checkpoint(
            config.tokenizer or config.model, config.tokenizer_revision, config.hub_access
        )
    files = {path.name: path for path in _existing(checkpoint, _TOKENIZER_FILES)}
    if "tokenizer.json" not in files or config.tokenizer_mode == "slow":
        files |= {path.name: path for path in _existing(checkpoint, _VOCABULARY_FILES)}
    paths = list(files.values())
    if checkpoint.folder:
        paths += sorted(checkpoint.folder.glob("additional_chat_templates/*.jinja"))
    remote_code = None
    if config.trust_remote_code:
        remote_code = (checkpoint.read_json("tokenizer_config.json") or {}).get("auto_map")
    return _json_checksum([_files_checksum(paths), remote_code])


def _existing(checkpoint: Checkpoint, names: Iterable[str]) -> list[Path]:
    # transformers also goes on without those that an offline cache knows nothing about.
    find = functools.partial(checkpoint.find, required_offline=False)
    with ThreadPoolExecutor(_THREADS) as pool:  # on the hub, each name is a request
        return [path for path in pool.map(find, names) if path]


def _files_checksum(paths: list[Path]) -> str:
    """Every byte counts, since a fine-tune may change a single row. Threads share the reading."""
    chunks = []
    for path in paths:
        chunks += [(path, start) for start in range(0, path.stat().st_size, _CHUNK_BYTES)]
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        checksums = pool.map(_chunk_checksum, chunks)
        return _json_checksum(list(with_progress(checksums, "Checksumming the model", len(chunks))))


def _chunk_checksum(chunk: tuple[Path, int]) -> int:
    path, start = chunk
    with path.open("rb") as file:
        file.seek(start)
        return zlib.crc32(file.read(_CHUNK_BYTES))


def _json_checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
