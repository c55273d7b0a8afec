"""Reading one prompt, in any of the forms of `stepgraph.inputs`."""

import array
import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from stepgraph.config import EngineConfig, checks
from stepgraph.runtime.engine.modality import Modality

_KEYS = (
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "prompt_embeds",
    "multi_modal_data",
    "mm_processor_kwargs",
)


@dataclass
class Prompt:
    """A prompt's parts. `token_ids` is unchecked, and None until a text is tokenized."""

    text: str | None
    token_ids: Any = None
    cache_salt: str = ""
    embeddings: Any = None
    media: list[Any] = field(default_factory=list)
    processor_options: dict[str, Any] = field(default_factory=dict)
    """Its `mm_processor_kwargs`."""
    num_special: tuple[int, int] = (0, 0)
    """The tokens that the tokenizer added at the start and at the end, which truncation keeps."""

    def truncate(self, length: int, side: str) -> None:
        tokens = self.token_ids
        count = count_token_ids(tokens)
        if count <= length or not hasattr(tokens, "__getitem__"):
            return
        num_leading, num_trailing = self.num_special
        if length <= num_leading + num_trailing:
            raise ValueError(f"truncating to {length} tokens leaves only the special ones")
        if side == "right":
            kept = slice(num_leading, length - num_trailing)
        else:
            kept = slice(count - length + num_leading, count - num_trailing)
        if num_leading or num_trailing:
            self.token_ids = [*tokens[:num_leading], *tokens[kept], *tokens[count - num_trailing :]]
        else:
            self.token_ids = tokens[kept]
        if self.embeddings is not None:
            self.embeddings = self.embeddings[..., kept, :]


def is_token_ids(given: Any) -> bool:
    """Whether it is one prompt's ids, and no list of prompts."""
    if isinstance(given, list | tuple | array.array):
        return bool(given) and isinstance(given[0], Real)
    if getattr(given, "ndim", None) != 1 or not len(given):
        return False
    first = next(iter(given))  # a pandas column of texts has one dimension too
    return isinstance(first.item() if getattr(first, "ndim", None) == 0 else first, Real)


def parse_prompt(given: Any, config: EngineConfig, modality: Modality | None) -> Prompt:
    # Most prompts are plain text, and a job may have millions.
    if isinstance(given, str) and (modality is None or modality.is_optional):
        return Prompt(checks.text("the prompt", given))
    fields = {"prompt": given} if isinstance(given, str) else given
    if is_token_ids(given) or (isinstance(given, list) and not given):
        fields = {"prompt_token_ids": given}
    if _is_chat(fields):
        raise ValueError("messages are not a prompt; use chat, or stream_chat for a stream")
    if not isinstance(fields, Mapping):
        checks.refuse("a prompt", "a string, a list of token ids or a dict", fields)
    if modality:
        fields = modality.unwrap(fields)
    for key, value in fields.items():
        if key not in _KEYS and not _is_empty(value):
            known = checks.nearest(key, _KEYS)
            raise ValueError(f"the prompt key {key!r} is not supported; {known}")

    text, token_ids, salt, embeddings, media, options = map(fields.get, _KEYS)
    if embeddings is not None:
        token_ids = _placeholder_ids(embeddings, token_ids, config)
    if text is not None:
        checks.text("the prompt", text)
    elif token_ids is None:
        raise ValueError("a prompt needs 'prompt' or 'prompt_token_ids'")
    return Prompt(
        text=text,
        token_ids=token_ids,
        cache_salt="" if salt is None else checks.text("cache_salt", salt),
        embeddings=embeddings,
        media=[] if media is None else _media_items(media, config, modality),
        processor_options={} if options is None else processor_options(options, modality),
    )


def count_token_ids(token_ids: Any) -> int:
    """It reads no id, so that an overlong prompt is refused quickly."""
    if type(token_ids) is np.ndarray and token_ids.ndim == 1 and len(token_ids):
        return len(token_ids)  # the checks below are slow for a job of small prompts
    is_list = isinstance(token_ids, Collection) or hasattr(token_ids, "tolist")  # Arrow's arrays
    if isinstance(token_ids, str | bytes | Mapping) or not is_list:
        checks.refuse("prompt_token_ids", "a list of integers", token_ids)
    length = checks.length("prompt_token_ids", token_ids)
    if not length:
        raise ValueError("the prompt is empty")
    return length


def token_array(token_ids: Any, vocab_size: int) -> np.ndarray:
    """A checked int32 copy."""
    if getattr(token_ids, "ndim", 1) != 1:
        checks.refuse("prompt_token_ids", "a list of integers", token_ids)
    if hasattr(token_ids, "tolist") and not isinstance(token_ids, array.array):
        token_ids = token_ids.tolist()
    try:
        tokens = np.frombuffer(array.array("I", token_ids), np.uint32)
    except (TypeError, OverflowError):
        tokens = None
    if tokens is None or tokens.max() >= vocab_size:
        for token in token_ids:  # slow, but it names the bad id
            checks.integer("an id in prompt_token_ids", token, 0, vocab_size - 1)
        checks.refuse("prompt_token_ids", "a list of integers", token_ids)
    return tokens.view(np.int32)


def _is_chat(given: Any) -> bool:
    """Whether it is a message, a list of them, or a dict that holds such a list."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if not isinstance(first, Mapping) or not first.keys().isdisjoint(_KEYS):
        return False
    return "role" in first or "messages" in first


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | None) and not value


def _placeholder_ids(embeddings: Any, token_ids: Any, config: EngineConfig) -> list[int]:
    if not config.enable_prompt_embeds:
        raise ValueError("prompt_embeds needs LLM(enable_prompt_embeds=True)")
    if token_ids is not None:
        raise ValueError("a prompt takes 'prompt_token_ids' or 'prompt_embeds', not both")
    shape = tuple(getattr(embeddings, "shape", ()))
    if len(shape) < 2 or shape[:-2] not in ((), (1,)):
        checks.refuse("prompt_embeds", "a tensor [tokens, size]", shape or embeddings)
    return [0] * shape[-2]


def processor_options(given: Any, modality: Modality | None) -> dict[str, Any]:
    options = checks.mapping("mm_processor_kwargs", given)
    if options and not (modality and modality.takes_processor_options):
        raise ValueError("mm_processor_kwargs is for images, and this model takes none")
    return copy.deepcopy(options)


def _media_items(media: Any, config: EngineConfig, modality: Modality | None) -> list[Any]:
    """The items of `multi_modal_data`, which must all be of the model's modality."""
    items: list[Any] = []
    for name, given in checks.mapping("multi_modal_data", media).items():
        if modality is None or name != modality.name:
            takes = repr(modality.name) if modality else "only text"
            raise ValueError(f"multi_modal_data has {name!r}, and this model takes {takes}")
        # A list that ends in a number is one clip: its samples, or those and their rate.
        if isinstance(given, list) and not (given and isinstance(given[-1], Real)):
            items = given
        elif given is not None:
            items = [given]
        if items and config.language_model_only:
            raise ValueError(f"it has {len(items)} of {name!r}, and language_model_only is set")
        limit = (config.limit_mm_per_prompt or {}).get(name, len(items))
        if len(items) > limit:
            raise ValueError(f"it has {len(items)} of {name!r}; limit_mm_per_prompt is {limit}")
    return items
