"""The fields that each route takes. Their types describe the API, and other code checks values."""

import codecs
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic_core import from_json
from starlette.requests import Request

from stepgraph.config import checks
from stepgraph.config.fields import declarations
from stepgraph.protocol.request_fields import UNSUPPORTED_FIELDS
from stepgraph.sampling_params import SamplingParams
from stepgraph.server.errors import ApiError

FORM_TYPE = "multipart/form-data"

Body = dict[str, Any]
_Object = dict[str, Any]
_Prompts = str | list[str] | list[int] | list[list[int]]

_NO_EFFECT = {
    "user": str,
    "safety_identifier": str,
    "metadata": _Object,
    "store": bool,
    "service_tier": str,
    "prediction": _Object,
    "prompt_cache_key": str,
    "prompt_cache_retention": str,
}
"""These are for OpenAI's own records and caches, and change no answer."""
_ANY_RUN = {
    "model": str,
    "request_id": str,
    "priority": int,
    "cache_salt": str,
    "add_special_tokens": bool,
    "truncate_prompt_tokens": int,
    "truncation_side": Literal["left", "right"],
    **_NO_EFFECT,
}
_ANY_GENERATION = {
    "stream": bool,
    "stream_options": _Object,
    "return_token_ids": bool,
    "return_tokens_as_token_ids": bool,
    **_ANY_RUN,
}
_ONLY_IN_PYTHON = ("detokenize", "extra_args", "output_kind")
_SAMPLING = {
    **{x.name: x.type for x in declarations(SamplingParams) if x.name not in _ONLY_IN_PYTHON},
    "structured_outputs": _Object,
    "response_format": _Object,
    "max_completion_tokens": int,
    "vllm_xargs": _Object,
}
_CONVERSATION = {
    "messages": list[_Object],
    "tools": list[_Object],
    "tool_choice": Literal["auto", "none", "required"] | _Object,
    "documents": list[_Object],
    "reasoning_effort": str,
    "chat_template": str,
    "chat_template_kwargs": _Object,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
}

COMPLETION = {"prompt": _Prompts, "echo": bool, **_SAMPLING, **_ANY_GENERATION}
CHAT = {
    **_CONVERSATION,
    "parallel_tool_calls": bool,
    "include_reasoning": bool,
    "mm_processor_kwargs": _Object,
    **_SAMPLING,
    "logprobs": bool,
    "top_logprobs": int,
    **_ANY_GENERATION,
}
_ANY_POOLING = {"use_activation": bool, "prompt_name": str, **_ANY_RUN}
CLASSIFY = {
    "input": _Prompts,
    "messages": list[_Object],
    "chat_template": str,
    "chat_template_kwargs": _Object,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
    **_ANY_POOLING,
}
EMBEDDING = {
    "encoding_format": Literal["float", "base64"],
    "dimensions": int,
    "normalize": bool,
    **CLASSIFY,
}
POOLING = {"task": str, "step_tag_id": int, "returned_token_ids": list[int], **EMBEDDING}
_ANY_SCORING = {
    "max_tokens_per_query": int,
    "max_tokens_per_doc": int,
    "instruction": str,
    "chat_template_kwargs": _Object,
    **_ANY_POOLING,
}
SCORE_QUERIES = ("queries", "text_1", "data_1")
SCORE_DOCUMENTS = ("documents", "items", "text_2", "data_2")
SCORE = {**dict.fromkeys(SCORE_QUERIES + SCORE_DOCUMENTS, str | list[str]), **_ANY_SCORING}
RERANK = {
    "query": str,
    "documents": list[str | _Object],
    "top_n": int,
    "return_documents": bool,
    **_ANY_SCORING,
}
AUDIO = {
    "file": bytes,
    "model": str,
    "language": str,
    "prompt": str,
    "response_format": Literal["json", "text", "srt", "verbose_json", "vtt"],
    "temperature": float,
    "timestamp_granularities": list[Literal["segment", "word"]],
    "chunking_strategy": Literal["auto"],
    "stream": bool,
    "punctuation": bool,
    "priority": Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)],
}
"""A form, which `read_form` converts to these types."""
TOKENIZE = {
    "model": str,
    "prompt": str,
    **_CONVERSATION,
    "add_special_tokens": bool,
    "return_token_strs": bool,
}
DETOKENIZE = {"model": str, "tokens": list[int]}
LOAD_LORA = {"lora_name": str, "lora_path": str, "load_inplace": bool}
UNLOAD_LORA = {"lora_name": str}
SCALE = {"new_data_parallel_size": int, "drain_timeout": float}
COLLECTIVE_RPC = {"method": str, "timeout": float, "args": list[Any], "kwargs": _Object}


def read_body(request: Request, fields: Collection[str], required: Collection[str] = ()) -> Body:
    """The request's JSON without its nulls, which mean the default."""
    try:
        given = from_json(request.state.body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the request's body is not JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    body = {name: value for name, value in given.items() if value is not None}
    for name in required:
        if name not in body:
            raise ApiError(400, f"the request needs the field {name!r}", name)
    for name in body:
        # `parse_request` knows which values of these ask for nothing, and what to do instead.
        if name not in fields and not ("temperature" in fields and name in UNSUPPORTED_FIELDS):
            shown = name[:100]
            raise ApiError(400, f"{shown!r} is not a field; {checks.nearest(shown, fields)}", shown)
    return body


def shared_fields(body: Body) -> Body:
    """Those of a generation or a conversation that a batch job's row can have too."""
    return {name: value for name, value in body.items() if name not in _ANY_GENERATION}


def flag(body: Body, name: str, default: bool = False) -> bool:
    return checks.flag(name, body.get(name, default))


def openapi_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    properties = {name: pydantic.TypeAdapter(kind).json_schema() for name, kind in fields.items()}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    media_type = FORM_TYPE if bytes in fields.values() else "application/json"
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}
