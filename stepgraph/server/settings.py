"""The flags of `stepgraph serve` that are not the engine's, and the limits that have no flag."""

from dataclasses import dataclass, field
from typing import Any

MAX_HEADER_BYTES = 2**20
MAX_BODY_BYTES = 2**25
MAX_TOTAL_BODY_BYTES = 2**30
"""Of all unfinished requests together."""
MAX_N = 128
MAX_PROMPTS = 2048
MAX_STOP_STRINGS = 128
MAX_BAD_WORDS = 4096
MAX_STOP_CHARACTERS = 256
"""Of a stop string or a bad word."""
MAX_TOKENIZE_CHARACTERS = 2**22
MAX_AUDIO_HOURS = 12
"""Silence compresses so well that a body within the limit could hold weeks."""
MAX_CLIPS_PER_REQUEST = 32
"""Of one audio file, in the engine at a time."""


@dataclass(frozen=True)
class ServerSettings:
    """Each field is the flag of the same name. `cli/serve.py` has the defaults and the help."""

    host: str
    port: int
    uds: str | None
    api_key: list[str] = field(repr=False)
    ssl_keyfile: str | None
    ssl_certfile: str | None
    allowed_origins: list[str]
    root_path: str
    shutdown_timeout: float
    uvicorn_log_level: str
    disable_uvicorn_access_log: bool
    max_queued_seqs: int

    served_model_name: list[str]
    lora_modules: list[tuple[str, str]]
    """Each adapter's name and path."""
    chat_template_content_format: str
    default_chat_template_kwargs: dict[str, Any]
    return_tokens_as_token_ids: bool

    trust_request_chat_template: bool
    allowed_local_media_path: str | None
    allowed_media_domains: list[str]
    allow_runtime_lora_updating: bool
    dev_mode: bool
