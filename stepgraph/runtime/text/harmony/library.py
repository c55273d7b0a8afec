"""Loading OpenAI's harmony library from a checkpoint's tokenizer, so that it downloads nothing.

The library reads its vocabulary from the folder that an environment variable names, and takes no
file but the published one. gpt-oss's tokenizer has the same tokens, so the file is made from them.
"""

import base64
import hashlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from stepgraph.runtime.text.tokenizer import Tokenizer, byte_level_bytes

_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_FILE_NAME = "o200k_base.tiktoken"
_FILE_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
_NUM_ORDINARY_TOKENS = 199_998
_ENVIRONMENT_LOCK = threading.Lock()


def load_encoding(tokenizer: Tokenizer) -> Any | None:
    """The library's `HarmonyEncoding`. None if the tokenizer has another vocabulary."""
    vocabulary = _vocabulary_file(tokenizer)
    if vocabulary is None:
        return None
    import openai_harmony

    with tempfile.TemporaryDirectory() as folder, _ENVIRONMENT_LOCK:
        Path(folder, _FILE_NAME).write_bytes(vocabulary)
        previous = os.environ.get(_FOLDER_VARIABLE)
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            return openai_harmony.load_harmony_encoding("HarmonyGptOss")
        finally:
            if previous is None:
                del os.environ[_FOLDER_VARIABLE]
            else:
                os.environ[_FOLDER_VARIABLE] = previous


def _vocabulary_file(tokenizer: Tokenizer) -> bytes | None:
    """In tiktoken's format: a line for each token, with its bytes in base64 and its id."""
    backend = getattr(tokenizer.wrapped, "backend_tokenizer", None)
    if backend is None or backend.get_vocab_size() < _NUM_ORDINARY_TOKENS:
        return None
    lines = []
    for token in range(_NUM_ORDINARY_TOKENS):
        token_bytes = byte_level_bytes(backend.id_to_token(token) or "")
        lines.append(b"%s %d\n" % (base64.b64encode(token_bytes), token))
    file = b"".join(lines)
    return file if hashlib.sha256(file).hexdigest() == _FILE_SHA256 else None
