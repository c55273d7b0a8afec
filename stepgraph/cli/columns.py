"""Sorting a row's columns into the fields of a request, and the user's own."""

import difflib
import functools
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from stepgraph.cli.prompt_template import PromptTemplate
from stepgraph.config import checks
from stepgraph.protocol.request_fields import FIELDS, PROMPT_FIELDS, SAMPLING_FIELDS, set_once

_NESTED = ("sampling_params", "extra_body")
"""Columns that hold more fields, and nothing of the user's."""
_WITHOUT_EFFECT = frozenset(
    {
        "metadata",
        "model",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_retention",
        "request_id",
        "return_token_ids",
        "safety_identifier",
        "service_tier",
        "store",
        "stream",
        "stream_options",
        "user",
    }
)
"""Fields of OpenAI's and vLLM's requests that do not shape an answer."""
_TEXT_FIELDS = ("prompt", "decoder_prompt", "cache_salt", "chat_template", "suffix")
_OPENAI_URLS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
"""The endpoints of OpenAI's batch files that generate, and where each has its prompt."""

_TYPO_TARGETS = (
    *(name for name in SAMPLING_FIELDS if len(name) > 4),
    "cache_salt",
    "chat_template_kwargs",
    "max_completion_tokens",
    "mm_processor_kwargs",
    "multi_modal_data",
    "response_format",
    "sampling_params",
    "tools",
)
"""A column that is nearly one of these is refused. Other fields are too like ordinary words."""


@functools.lru_cache(1024)
def _squashed(name: str) -> str:
    """The same for "Max Tokens", "maxTokens" and "max_tokens"."""
    return re.sub(r"[ _-]", "", name.casefold())


_FIELD_NAMES = {_squashed(name): name for name in (*FIELDS, *_NESTED)}


@dataclass(frozen=True)
class Columns:
    """What the command's options say about the columns. Their names match in any letter case."""

    prompt_column: str | None = None
    template: PromptTemplate | None = None
    kept: Collection[str] = ()
    """Columns that are the user's, whatever their names."""
    chat: bool = False
    system: str | None = None

    @property
    def prompt_columns(self) -> list[str]:
        """A table's header has at least one of these. `open_input` takes them in lower case."""
        return [name.lower() for name in self._prompt_sources or PROMPT_FIELDS]

    def split(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The `id` and `extra` that a result repeats, and the columns for `fields`. Never fails."""
        is_openai = _is_openai(row)
        label: dict[str, Any] = {}
        extra = {}
        rest = {}
        for name, value in row.items():
            if "id" not in label and name.casefold() == ("custom_id" if is_openai else "id"):
                label["id"] = value
            elif self.prompt_column and name.casefold() == self.prompt_column.casefold():
                continue
            elif self._is_users(name) and not (is_openai and name == "body"):
                extra[name] = value
            else:
                rest[name] = value
        return label | ({"extra": extra} if extra else {}), rest

    def fields(
        self, row: Mapping[str, Any], rest: Mapping[str, Any], has_text_cells: bool
    ) -> dict[str, Any]:
        """The request's fields, under the names in `FIELDS`. `rest` is from `split`."""
        fields: dict[str, Any] = {}
        _collect(fields, rest, has_text_cells)
        if self._prompt_sources:
            set_once(fields, "prompt", self._prompt(row))
        if _is_openai(row):
            _check_url(row.get("url"), fields)
        _name_prompt_by_type(fields)
        if isinstance(media := fields.get("multi_modal_data"), dict):
            fields["multi_modal_data"] = {kind: _media_sources(x) for kind, x in media.items()}

        if self.chat and "prompt" in fields and "messages" not in fields and not _is_openai(row):
            fields["messages"] = [_user_message(fields)]
        if self.system is not None and not fields.keys().isdisjoint(PROMPT_FIELDS):
            fields["messages"] = _with_system_message(fields.get("messages"), self.system)
        if fields.keys().isdisjoint(PROMPT_FIELDS):
            raise ValueError(
                f"it needs exactly one of {', '.join(PROMPT_FIELDS)}; "
                "--column or --template takes it from other columns"
            )
        return fields

    @functools.cached_property
    def _prompt_sources(self) -> tuple[str, ...]:
        if self.template:
            return self.template.columns
        return (self.prompt_column,) if self.prompt_column else ()

    @functools.cached_property
    def _claimed(self) -> set[str]:
        return {name.casefold() for name in (*self.kept, *self._prompt_sources)}

    def _is_users(self, name: str) -> bool:
        if name.casefold() in self._claimed:
            return True
        field = _FIELD_NAMES.get(_squashed(name))
        if self._prompt_sources:  # then no other column holds the prompt, or is a typo of one
            return field in PROMPT_FIELDS or not (field or _is_near(name, _TYPO_TARGETS))
        return not (field or _is_near(name, _TYPO_TARGETS + PROMPT_FIELDS))

    def _prompt(self, row: Mapping[str, Any]) -> Any:
        values = {name: _cell(row, name) for name in self._prompt_sources}
        if self.template:
            return self.template.fill(values)
        (value,) = values.values()
        if value is None:
            raise ValueError(f"its column {self.prompt_column!r} is empty")
        return value if isinstance(value, str | list) else json.dumps(value, ensure_ascii=False)


@functools.lru_cache(1024)
def _is_near(name: str, fields: tuple[str, ...]) -> bool:
    return bool(difflib.get_close_matches(name.casefold(), fields, cutoff=0.82))


def _cell(row: Mapping[str, Any], column: str) -> Any:
    if column in row:
        return row[column]
    values = [value for name, value in row.items() if name.casefold() == column.casefold()]
    if len(values) != 1:
        found = ", ".join(map(repr, list(row)[:20]))
        raise ValueError(f"it needs one column {column!r}, and has {found}")
    return values[0]


def _is_openai(row: Mapping[str, Any]) -> bool:
    return "custom_id" in row and isinstance(row.get("body"), dict)


def _check_url(url: Any, fields: Mapping[str, Any]) -> None:
    if url is not None:
        needed = _OPENAI_URLS[checks.choice("url", url, list(_OPENAI_URLS))]
        if needed not in fields:
            raise ValueError(f"the body of a request to {url} needs {needed}")


def _collect(fields: dict[str, Any], columns: Mapping[str, Any], has_text_cells: bool) -> None:
    """Add the columns to `fields`, with those nested in them."""
    for column, cell in columns.items():
        name = "body" if column == "body" else _FIELD_NAMES.get(_squashed(column))
        if cell is None or column in _WITHOUT_EFFECT:  # a table's empty cell is None
            continue
        if name is None:
            raise ValueError(
                f"{column!r} is not a field; {checks.nearest(column.casefold(), FIELDS)}. "
                "--keep-column marks a column as your own"
            )
        value = _typed(name, cell, has_text_cells)
        if value is None:
            continue
        if name in (*_NESTED, "body"):
            _collect(fields, checks.mapping(column, value), has_text_cells=False)
        else:
            set_once(fields, name, value)


def _typed(name: str, cell: Any, has_text_cells: bool) -> Any:
    """Tables hold numbers and objects as text, and whole numbers beside an empty cell as floats."""
    if isinstance(cell, str) and name not in _TEXT_FIELDS:
        if name in ("stop", "bad_words"):
            return _strings(name, cell) if has_text_cells else cell
        try:
            cell = json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
        except (ValueError, RecursionError):
            return cell  # the field's own check refuses it, unless it takes text
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _strings(name: str, cell: str) -> str | list[Any]:
    """One string, such as "[END]", unless the cell starts like a list of them."""
    if not re.match(r"""\[\s*["'\]]""", cell):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        checks.refuse(name, "a string, or a list in JSON with double quotes", cell)


def _media_sources(given: Any) -> Any:
    """`datasets` stores an image or a clip as an object with its bytes or its path."""
    if isinstance(given, list):
        return [_media_sources(x) if isinstance(x, dict) else x for x in given]
    if isinstance(given, dict) and given and given.keys() <= {"bytes", "path"}:
        return given.get("bytes") or given.get("path") or given
    return given


def _name_prompt_by_type(fields: dict[str, Any]) -> None:
    """Under `prompt`, TRL's data sets hold chats, and OpenAI's requests token ids or a list."""
    prompt = fields.get("prompt")
    if not isinstance(prompt, list) or not prompt:
        return
    if isinstance(prompt[0], dict | int):
        set_once(fields, "messages" if isinstance(prompt[0], dict) else "prompt_token_ids", prompt)
        del fields["prompt"]
    elif len(prompt) == 1:
        fields["prompt"] = prompt[0]
        _name_prompt_by_type(fields)
    else:
        raise ValueError(f"it has {len(prompt)} prompts; give each a row of its own")


def _user_message(fields: dict[str, Any]) -> dict[str, Any]:
    """It takes the prompt out of `fields`, and any images that go with it."""
    text = checks.text("the prompt", fields.pop("prompt"))
    media = fields.get("multi_modal_data")
    if not isinstance(media, dict) or media.keys() != {"image"}:
        return {"role": "user", "content": text}
    images = fields.pop("multi_modal_data")["image"]
    listed = images if isinstance(images, list) else [images]
    parts = [{"type": "image", "image": image} for image in listed if image is not None]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _with_system_message(messages: Any, system: str) -> list[Any]:
    """A row's own wins, as its other fields do."""
    if messages is None:
        raise ValueError("--system needs a chat, and this row is not one")
    messages = checks.listed("messages", messages)
    if any(isinstance(x, dict) and x.get("role") in ("system", "developer") for x in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]
