"""Bodies of multipart/form-data, in which every value arrives as text or as a file."""

import asyncio
import typing
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any

import pydantic
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from stepgraph.config import checks
from stepgraph.server.errors import ApiError
from stepgraph.server.fields import FORM_TYPE, Body

_MAX_FIELDS = 64
_CHUNK_BYTES = 2**16


async def read_form(request: Request, fields: Mapping[str, Any], required: Collection[str]) -> Body:
    """The values in the types of `fields`, with files as bytes. An empty text means the default."""
    form = await _parse(request)
    body: Body = {}
    try:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")[:100]  # as OpenAI's clients mark a list's items
            if name not in fields:
                raise ApiError(
                    400, f"{name!r} is not a field; {checks.nearest(name, fields)}", name
                )
            if isinstance(value, UploadFile) != (fields[name] is bytes):
                expected = "an uploaded file" if fields[name] is bytes else "text, and not a file"
                raise ApiError(400, f"{name} must be {expected}", name)
            if name in body and typing.get_origin(fields[name]) is not list:
                raise ApiError(400, f"the request has the field {name!r} twice", name)
            if isinstance(value, UploadFile):
                body[name] = await value.read()
            elif value and typing.get_origin(fields[name]) is list:
                body[name] = body.get(name, []) + _converted(name, fields[name], [value])
            elif value:
                body[name] = _converted(name, fields[name], value)
    finally:
        await form.close()
    for name in required:
        if name not in body:
            raise ApiError(400, f"the request needs the field {name!r}", name)
    return body


async def _parse(request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith(FORM_TYPE):
        raise ApiError(400, f"the request's body must be {FORM_TYPE}")
    chunks = _chunks(request.state.body)
    parser = MultiPartParser(request.headers, chunks, max_files=1, max_fields=_MAX_FIELDS)
    try:
        return await parser.parse()
    except (MultiPartException, FormParserError) as error:
        raise ApiError(400, f"the request's body is not a valid form: {error}") from None


async def _chunks(body: bytearray) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(body), _CHUNK_BYTES):
        yield bytes(body[start : start + _CHUNK_BYTES])
        await asyncio.sleep(0)  # the parser is Python, and other requests go on meanwhile


def _converted(name: str, kind: Any, value: Any) -> Any:
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        raise ApiError(400, f"{name}: {error.errors()[0]['msg']}", name) from None
