"""A tokenizer as transformers loaded it once, for later starts to use without transformers.

Importing transformers takes longer than all the rest of a warm start.
"""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

_METHODS = (
    "__call__",
    "__len__",
    "_encode_plus",
    "_switch_to_input_mode",
    "added_tokens_decoder",
    "apply_chat_template",
    "convert_tokens_to_ids",
    "get_chat_template",
    "set_truncation_and_padding",
)
"""A class that has its own version of one of these does more than its backend."""
_ATTRIBUTES = (
    "bos_token",
    "chat_template",
    "eos_token_id",
    "model_input_names",
    "special_tokens_map",
    "split_special_tokens",
    "truncation_side",
    "unk_token_id",
)


def describe(tokenizer: Any) -> dict[str, Any] | None:
    """What `CachedTokenizer` needs beside the backend. None if it could not stand in."""
    from transformers import TokenizersBackend

    own = type(tokenizer)
    is_plain = own.__module__.startswith("transformers.") and all(
        getattr(own, name, None) is getattr(TokenizersBackend, name, None) for name in _METHODS
    )
    if not is_plain or not isinstance(tokenizer.chat_template, str | None):
        return None
    description = {name: getattr(tokenizer, name) for name in _ATTRIBUTES}
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    description["chat_arguments"] = list(arguments)
    description["added_tokens"] = _added_tokens(tokenizer.backend_tokenizer)
    return json.loads(json.dumps(description))


class CachedTokenizer:
    """The part of transformers' interface that the engine uses, over the same Rust backend."""

    def __init__(self, backend: Any, description: dict[str, Any], load: Callable[[], Any]) -> None:
        """`load` gives transformers' own tokenizer, for what is rarely needed."""
        if _added_tokens(backend) != description["added_tokens"]:
            raise ValueError("its added tokens have changed their ids")
        self.backend_tokenizer = backend
        self.bos_token: str | None = description["bos_token"]
        self.chat_template: str | None = description["chat_template"]
        self.eos_token_id: int | None = description["eos_token_id"]
        self.truncation_side: str = description["truncation_side"]
        self.unk_token_id: int | None = description["unk_token_id"]
        self.model_input_names: list[str] = description["model_input_names"]
        self.special_tokens_map: dict[str, Any] = description["special_tokens_map"]
        self._chat_arguments = set(description["chat_arguments"])
        self._load = load
        backend.encode_special_tokens = description["split_special_tokens"]
        backend.no_padding()

    @functools.cached_property
    def original(self) -> Any:
        return self._load()

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size()

    def __call__(
        self,
        texts: list[str] | list[tuple[str, str]],
        add_special_tokens: bool,
        max_length: int | None = None,
        **_: Any,
    ) -> dict[str, list[list[int]]]:
        """The other options only keep transformers from returning more than the ids."""
        backend = self.backend_tokenizer
        if max_length:
            backend.enable_truncation(max_length, direction=self.truncation_side)
        elif backend.truncation:
            backend.no_truncation()
        encoded = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return {"input_ids": [each.ids for each in encoded]}

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return self.backend_tokenizer.get_added_tokens_decoder()

    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int | None]:
        ids = map(self.backend_tokenizer.token_to_id, tokens)
        return [self.unk_token_id if token is None else token for token in ids]

    def get_chat_template(self, given: str | None, tools: Any) -> str | None:
        return self.chat_template if given is None else given

    def apply_chat_template(self, messages: list[Any], **options: Any) -> str:
        from stepgraph.runtime.text.chat.jinja_environment import compile_template

        variables: dict[str, Any] = {"tools": None, "documents": None}
        variables |= {"add_generation_prompt": False} | options
        template = compile_template(variables.pop("chat_template"))
        del variables["tokenize"]
        if not variables.get("continue_final_message"):
            variables.pop("continue_final_message", None)
        arguments = self._chat_arguments.intersection(variables)
        given = [*(variables["tools"] or ()), *(variables["documents"] or ())]
        is_plain = arguments == {"tools", "documents", "add_generation_prompt"} and all(
            isinstance(x, dict) for x in given
        )
        if template is None or not is_plain or not messages:
            return self.original.apply_chat_template(messages, **options)
        return template.render(messages=messages, **self.special_tokens_map | variables)


def _added_tokens(backend: Any) -> list[list[Any]]:
    return [[token, x.content] for token, x in sorted(backend.get_added_tokens_decoder().items())]
