"""Keeping a loaded tokenizer in the compile cache, under a key of all that shaped it."""

import json
import logging
import os
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from stepgraph.compile.entries import Entries, checksum
from stepgraph.config.hub import HubAccess
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.runtime.text.cached_tokenizer import CachedTokenizer, describe
from stepgraph.runtime.text.tokenizer_loading import fetch_files, load_tokenizer

logger = logging.getLogger("stepgraph")

_BACKEND = "tokenizer.json"
_DESCRIPTION = "description.json"
_SOURCE_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
_AUTO_TOKENIZER = "transformers.models.auto.tokenization_auto"


@dataclass(frozen=True)
class _Source:
    """The arguments of `load_tokenizer`, and the files that it would read."""

    name: str
    revision: str | None
    trust_remote_code: bool
    access: HubAccess
    folder: Path
    files: dict[str, bytes]

    def factors(self) -> dict[str, Any]:
        own_source = sorted(Path(__file__).parent.glob("*tokenizer*.py"))
        return {
            "name": self.name,  # transformers picks some classes by it
            "folder": str(self.folder),  # on the Hub it names the commit, and so all other files
            "loaded by name": self.access.token is None,  # see `pretrained_arguments`
            "trust_remote_code": self.trust_remote_code,
            **{name: checksum(content) for name, content in self.files.items()},
            "stepgraph source": checksum(b"".join(path.read_bytes() for path in own_source)),
            **{package: metadata.version(package) for package in ("tokenizers", "transformers")},
        }

    def is_current(self) -> bool:
        return self == _read_source(self.name, self.revision, self.trust_remote_code, self.access)

    def load(self) -> Any:
        """A running engine outlives its files: a trainer replaces or deletes its checkpoints."""
        if self.is_current():
            return load_tokenizer(self.name, self.revision, self.trust_remote_code, self.access)
        with tempfile.TemporaryDirectory(prefix="stepgraph-") as folder:
            for name, content in self.files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
            return load_tokenizer(folder, None, self.trust_remote_code, self.access)


def load_through_cache(
    entries: Entries, name: str, revision: str | None, trust_remote_code: bool, access: HubAccess
) -> Any:
    """`load_tokenizer`'s result, or a `CachedTokenizer` that behaves like it."""
    # Once that is imported there is little to gain, and the user may have registered a class.
    was_imported = _AUTO_TOKENIZER in sys.modules
    source = None if was_imported else _read_source(name, revision, trust_remote_code, access)
    if source is None:
        return load_tokenizer(name, revision, trust_remote_code, access)
    factors = source.factors()
    for key in entries.candidates(factors):
        try:
            return _read_entry(entries, key, source)
        except Exception as error:  # whatever is wrong with the entry, loading replaces it
            logger.warning("rebuilding the damaged %s (%r)", entries.path(key), error)

    tokenizer = load_tokenizer(name, revision, trust_remote_code, access)
    description = describe(tokenizer)
    # Loading may have downloaded more files.
    loaded = _read_source(name, revision, trust_remote_code, access)
    if description and loaded and source.files.items() <= loaded.files.items():
        backend = tokenizer.backend_tokenizer.to_str().encode()
        files = {_BACKEND: backend, _DESCRIPTION: json.dumps(description).encode()}
        entries.write(loaded.factors(), "0" * 16, {"model": name}, files)
    return tokenizer


def _read_entry(entries: Entries, key: str, source: _Source) -> CachedTokenizer:
    import tokenizers

    _, files = entries.use(key)
    backend = tokenizers.Tokenizer.from_buffer(files[_BACKEND])
    return CachedTokenizer(backend, json.loads(files[_DESCRIPTION]), source.load)


def _read_source(
    name: str, revision: str | None, trust_remote_code: bool, access: HubAccess
) -> _Source | None:
    """None without a tokenizer.json, or for a fault that loading will report."""
    try:
        checkpoint = Checkpoint(name, None if os.path.isdir(name) else revision, access)
        tokenizer_file = fetch_files(checkpoint)["tokenizer.json"]
        if tokenizer_file is None:
            return None
        folder = tokenizer_file.parent
        paths = sorted({path for pattern in _SOURCE_FILES for path in folder.glob(pattern)})
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in paths if x.is_file()}
    except (ValueError, OSError):
        return None
    return _Source(name, revision, trust_remote_code, access, folder.absolute(), files)
