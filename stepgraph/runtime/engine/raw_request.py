"""A call's arguments, dealt out to its prompts."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepgraph.config import checks


class RawRequest(NamedTuple):
    """As the caller gave it, unchecked."""

    prompt: Any
    params: Any
    priority: Any = 0
    lora: Any = None
    special_tokens: bool = True
    number: int | None = None
    """For errors: its place in a call of several."""
    truncate: int | None = None


def raw_requests(
    prompts: Any, params: Any, priority: Any, lora: Any, special_tokens: bool = True,
    pools: bool = False, truncate: int | None = None,
) -> list[RawRequest]:  # fmt: skip
    single = isinstance(prompts, str | Mapping)
    prompts = [prompts] if single else checks.listed("prompts", prompts)
    params_name = "pooling_params" if pools else "sampling_params"
    fields = zip(
        prompts,
        _one_each(params_name, params, len(prompts)),
        _one_each("priority", 0 if priority is None else priority, len(prompts)),
        _one_each("lora_request", lora, len(prompts)),
        itertools.repeat(special_tokens),
        range(len(prompts)) if len(prompts) > 1 else [None],
        itertools.repeat(truncate),
        strict=False,
    )
    return list(map(RawRequest._make, fields))


def _one_each(name: str, given: Any, count: int) -> list[Any]:
    if not hasattr(given, "__len__") or isinstance(given, str | Mapping):
        return [given] * count
    if checks.length(name, given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts")
    return list(given)
