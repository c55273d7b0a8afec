"""Errors in OpenAI's shape, with the field of the request that caused them."""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

_TYPES = {
    400: "BadRequestError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    409: "ConflictError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_FIELDS_OF_WORD = {
    "max_tokens": ("max_completion_tokens",),
    "structured_outputs": ("response_format",),
    "tool_choice": ("tool_choice", "tools"),
    "tag": ("tags",),
    "extra_args": ("vllm_xargs",),
    "logprobs": ("top_logprobs",),
    "prompt_logprobs": ("logprobs",),
    **dict.fromkeys(("prompt", "prompt_token_ids"), ("prompt", "messages", "input")),
    **dict.fromkeys(("message", "conversation", "image", "tool_calls"), ("messages",)),
}
"""The engine's names for what a request may call otherwise."""
_ALSO_PROSE = ("model", "user", "stream", "store")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, _TYPES[400])
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.status}
        return {"error": fields}


@contextlib.contextmanager
def naming_field(fields: Collection[str], default: str | None = None) -> Iterator[None]:
    """Turn a `ValueError` into a 400 whose param is the first of `fields` that it speaks of."""
    try:
        yield
    except RecursionError:
        raise ApiError(400, "the request is nested too deeply", default) from None
    except ValueError as error:
        message = str(error)
        param = _first_field(message, fields) or default
        if param and param not in re.findall(r"\w+", message):
            message = f"{param}: {message}"
        raise ApiError(400, message, param) from None


def _first_field(message: str, fields: Collection[str]) -> str | None:
    words = re.findall(r"\w+", re.sub(r"^prompt \d+: ", "", message))
    for position, word in enumerate(words):
        if position and word in _ALSO_PROSE:
            continue
        for name in (*_FIELDS_OF_WORD.get(word, ()), word):
            if name in fields:
                return name
    return None
