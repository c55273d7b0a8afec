"""The sampling params of a call that passes none."""

from collections.abc import Mapping
from typing import Any, TypeVar

from stepgraph.models.loading.generation_config import default_sampling_params
from stepgraph.sampling_params import SamplingParams

Given = TypeVar("Given")


def params_or_default(
    params: Given | None, defaults: Mapping[str, Any], generates: bool
) -> Given | SamplingParams:
    """`defaults` are the checkpoint's. Raises if the engine does not generate."""
    if not generates:
        raise ValueError("a pooling engine cannot generate; call embed, classify, score or encode")
    return default_sampling_params(defaults) if params is None else params


def chat_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A chat's answer has an end of its own, so only the checkpoint's limit cuts it short."""
    return {"max_tokens": None, **defaults}
