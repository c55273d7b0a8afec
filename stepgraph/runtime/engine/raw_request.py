"""A call's arguments, split into one unchecked request for each prompt."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stepgraph.config import checks
from stepgraph.runtime.engine.prompt import is_token_ids


class RawRequest(NamedTuple):
    """One prompt and its settings, as the caller gave them. It can be sent to a worker."""

    prompt: Any
    params: Any
    priority: Any = 0
    lora: Any = None
    add_special_tokens: bool = True
    position: int | None = None
    """For error messages: its position in a call of several prompts."""
    truncate_prompt_tokens: int | None = None
    """The most tokens to keep, or -1 for as many as fit beside the output."""
    truncation_side: str | None = None
    """The side that is cut: by default "left" for generation, and "right" for pooling."""
    mm_processor_kwargs: Any = None
    """The call's, beneath the prompt's own."""


def raw_requests(
    prompts: Any,
    params: Any,
    *,
    params_name: str,
    priority: Any = None,
    lora: Any = None,
    add_special_tokens: bool = True,
    truncate_prompt_tokens: int | None = None,
    truncation_side: str | None = None,
    mm_processor_kwargs: Any = None,
    positions: Iterable[int] | None = None,
) -> list[RawRequest]:
    """`params`, `priority` and `lora` are each one value for all prompts, or a list.

    `positions` are for errors' messages, if the caller did not pass the prompts in this order.
    """
    is_single = isinstance(prompts, str | Mapping) or is_token_ids(prompts)
    prompts = [prompts] if is_single else checks.listed("prompts", prompts)
    count = len(prompts)
    columns = zip(
        prompts,
        _one_per_prompt(params_name, params, count),
        _one_per_prompt("priority", 0 if priority is None else priority, count),
        _one_per_prompt("lora_request", lora, count),
        itertools.repeat(add_special_tokens),
        (positions or range(count)) if count > 1 else [None],
        itertools.repeat(truncate_prompt_tokens),
        itertools.repeat(truncation_side),
        itertools.repeat(mm_processor_kwargs),
        strict=False,
    )
    return list(map(RawRequest._make, columns))


def unpack_job(job: Any, default_lora: Any) -> tuple[Any, Any, Any]:
    """The prompt, the params and the adapter of one of `generate_unordered`'s jobs."""
    parts = [] if isinstance(job, str | Mapping) or not isinstance(job, Iterable) else list(job)
    if len(parts) not in (2, 3):
        checks.refuse("a job", "(prompt, params) or (prompt, params, lora_request)", job)
    prompt, params, lora = parts if len(parts) == 3 else (*parts, None)
    return prompt, params, default_lora if lora is None else lora


def _one_per_prompt(name: str, given: Any, count: int) -> list[Any]:
    if not hasattr(given, "__len__") or isinstance(given, str | Mapping):
        return [given] * count
    if checks.length(name, given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts")
    return list(given)
