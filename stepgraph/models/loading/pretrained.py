"""The arguments that make transformers' `from_pretrained` read a checkpoint."""

from typing import Any

from stepgraph.models.loading.checkpoint import Checkpoint

_SUFFIXES = (".codes", ".jinja", ".json", ".model", ".py", ".spm", ".tiktoken", ".txt")
"""Of the files that tokenizers and processors are made from."""
_TEMPLATE_FOLDER = "additional_chat_templates"


def pretrained_arguments(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The name or folder, and the keyword arguments, for a tokenizer or a processor.

    transformers sends some requests with the token of the login, whichever one it is given. So
    with `hf_token` the files are downloaded here, and it gets their folder.
    """
    access = checkpoint.access
    # A folder needs these too: its tokenizer's code may be in a repository on the hub.
    options: dict[str, Any] = {"cache_dir": access.cache_dir, "token": access.token}
    if checkpoint.folder:
        return str(checkpoint.folder), options
    if access.token is None:
        return checkpoint.name, options | {"revision": checkpoint.revision}
    return str(checkpoint.download(_may_be_read)), options


def _may_be_read(filename: str) -> bool:
    folder, _, name = filename.rpartition("/")
    is_vocabulary = name.startswith("tokenizer.model")  # Mistral's has a version after it
    return folder in ("", _TEMPLATE_FOLDER) and (is_vocabulary or name.endswith(_SUFFIXES))
