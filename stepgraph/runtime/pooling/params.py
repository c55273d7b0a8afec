"""Checking a request's `PoolingParams` against the model, and filling in its defaults."""

from dataclasses import replace
from typing import Any, TypeVar

from stepgraph.config import checks
from stepgraph.models.pooling import PoolingConfig
from stepgraph.pooling_params import EMBEDDING_TASKS, TEXT_LIMITS, PoolingParams

_Value = TypeVar("_Value")

_FIELDS_OF_OTHER_TASKS = {
    "embed": ("step_tag_id", "returned_token_ids"),
    "classify": ("dimensions", "normalize", "step_tag_id", "returned_token_ids"),
    "token_embed": ("returned_token_ids",),
    "token_classify": ("dimensions", "normalize"),
}


def require_params(given: Any) -> PoolingParams:
    if not isinstance(given, PoolingParams):
        checks.refuse("pooling_params", "a PoolingParams, or a list of them", given)
    return given


def with_task(given: Any, task: str) -> PoolingParams:
    """None stands for the defaults."""
    params = PoolingParams() if given is None else require_params(given)
    if params.task not in (None, task):
        raise ValueError(f"pooling_params has task={params.task!r}, and this call is for {task!r}")
    return replace(params, task=task)


class ParamsResolver:
    """Checks a request's `PoolingParams`, and fills in the model's defaults.

    A result has a task, and `normalize` for an embedding or else `use_activation`.
    `normalize` stays None only where the checkpoint normalizes and then truncates.
    """

    def __init__(self, pooling: PoolingConfig, token_size: int, pooled_size: int) -> None:
        self._pooling = pooling
        self._sizes = {"token_embed": token_size, "embed": pooled_size}
        self.resolve(PoolingParams())  # so that a bad pooler_config is refused at the start

    def resolve(self, given: Any) -> PoolingParams:
        params = require_params(given)
        pooling = self._pooling
        defaults = pooling.defaults
        task = params.task or pooling.tasks[0]
        pooling.require_task(task)
        for name in _FIELDS_OF_OTHER_TASKS[task]:
            if getattr(params, name) is not None:
                raise ValueError(f"{name} is not for the task {task!r}")
        for name in TEXT_LIMITS:
            if name in (params.extra_kwargs or ()):
                raise ValueError(f"{name} is only for score; use truncate_prompt_tokens")

        step_tag_id = _first(params.step_tag_id, defaults.step_tag_id)
        params = replace(params, task=task, step_tag_id=step_tag_id, extra_kwargs=None)
        if task in EMBEDDING_TASKS:
            return self._for_embedding(params, task)
        asked = _first(params.returned_token_ids, defaults.returned_token_ids)
        labels = [] if asked is None else list(asked)
        for label in labels:
            checks.integer("an entry of returned_token_ids", label, 0, len(pooling.labels) - 1)
        return replace(
            params,
            use_activation=_first(params.use_activation, defaults.use_activation, True),
            returned_token_ids=labels if task == "token_classify" else None,
        )

    def _for_embedding(self, params: PoolingParams, task: str) -> PoolingParams:
        pooling = self._pooling
        defaults = pooling.defaults
        dimensions = params.dimensions or defaults.dimensions
        checks.integer("dimensions", dimensions or 1, 1, self._sizes[task])
        normalize = _first(
            params.normalize, params.use_activation, defaults.normalize, defaults.use_activation
        )
        if task == "token_embed" and not pooling.late_interaction:
            # The checkpoint's settings are about its pooled vector.
            normalize = _first(normalize, True)
        else:
            if normalize is None and (dimensions or not pooling.normalize_before_truncation):
                normalize = pooling.normalize
            dimensions = dimensions or pooling.truncate_dim
        return replace(params, dimensions=dimensions, normalize=normalize, use_activation=None)


def _first(*values: _Value | None) -> _Value | None:
    return next((value for value in values if value is not None), None)
