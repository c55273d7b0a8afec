"""A checkpoint's config.json.

It is read here rather than by transformers, whose import would add seconds to every start.
"""

import difflib
import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("stepgraph")


class ModelConfig:
    """The fields of config.json, as attributes, and the context length the engine will use."""

    def __init__(self, fields: Mapping[str, Any], max_model_len: int = 0) -> None:
        self.fields = dict(fields)
        self.max_model_len = max_model_len

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__.get("fields", {}).get(name)
        if value is None:
            raise MissingField(f"config.json has no {name!r}; add it there or in hf_overrides")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """A field, or `default` if it is absent or null."""
        value = self.fields.get(name)
        return default if value is None else value

    @property
    def rope(self) -> dict[str, Any]:
        """RoPE's parameters, from the layout of either transformers 4 or 5."""
        stated = self.get("rope_parameters", {}) | self.get("rope_scaling", {})
        kind = self.get("rope_scaling", {}).get("type") or stated.get("type") or "default"
        scaled = {"rope_type": kind} if kind != "default" else {}
        theta = self.get("rope_theta", 10000.0)
        return {"rope_type": "default", "rope_theta": theta} | stated | scaled

    @property
    def stream_size(self) -> int:
        return self.get("n_embd") or self.hidden_size

    @property
    def context_limit(self) -> int:
        """The longest sequence that the model has positions for."""
        limit = self.get("n_positions") or self.max_position_embeddings
        rope = self.rope
        if rope["rope_type"] in ("linear", "yarn"):
            trained = rope.get("original_max_position_embeddings") or limit
            limit = max(limit, int(trained * (rope.get("factor") or 1)))
        return int(limit)


def overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    for name in overrides.keys() - fields.keys():
        for near in difflib.get_close_matches(str(name), list(fields), n=1, cutoff=0.92):
            logger.warning("hf_overrides has %r, where config.json has %r", name, near)
    merged = fields | overrides
    if isinstance(text := overrides.get("text_config"), dict):
        merged["text_config"] = (fields.get("text_config") or {}) | text
    if "rope_theta" in overrides and merged.get("rope_parameters"):  # where transformers 5 has it
        merged["rope_parameters"] = merged["rope_parameters"] | {"rope_theta": merged["rope_theta"]}
    return merged


class MissingField(AttributeError, ValueError):
    """Bad input to the user, and an absent attribute to `getattr` and `copy`."""
