"""A Ray Data stage that runs a data set through a pool of engines."""

from typing import Any

import numpy as np

from stepgraph.config import EngineConfig, checks
from stepgraph.llm import LLM
from stepgraph.outputs import RequestOutput
from stepgraph.sampling_params import SamplingParams

__all__ = ["generate"]

_RESULT_COLUMNS = ("generated_text", "generated_token_ids", "finish_reason", "error")


def generate(
    dataset: Any,
    model: str,
    sampling_params: SamplingParams | None = None,
    *,
    column: str = "prompt",
    engines: int = 1,
    batch_size: int = 1024,
    gpus_per_engine: float | None = None,
    **arguments: Any,
) -> Any:
    """`dataset`, with the results in new columns. Other arguments go to each engine's `LLM`.

    `column` holds texts, or lists of token ids. By default an engine takes a GPU for each of its
    ranks, if the cluster has any.
    """
    import ray.data

    config = EngineConfig.from_arguments({"model": model, **arguments})
    if sampling_params is not None and sampling_params.snapshot().n != 1:
        raise ValueError("a row gets one completion, so n must be 1")
    if gpus_per_engine is None:
        has_gpus = ray.is_initialized() and ray.cluster_resources().get("GPU")
        gpus_per_engine = config.world_size if has_gpus else 0
    if 0 < checks.number("gpus_per_engine", gpus_per_engine, 0) < 1:
        # Engines that share a GPU start at once, so each needs a fixed part of its memory.
        config.gpu_memory_utilization = config.gpu_memory_utilization or 0.8 * gpus_per_engine
    return dataset.map_batches(
        _Stage,
        fn_constructor_args=(config, sampling_params, checks.text("column", column)),
        compute=ray.data.ActorPoolStrategy(size=checks.integer("engines", engines, 1)),
        batch_size=checks.integer("batch_size", batch_size, 1),
        batch_format="pyarrow",
        num_gpus=gpus_per_engine,
        max_restarts=-1,  # Ray runs a lost actor's batches again, and keeps one result of each
        max_task_retries=-1,
    )


class _Stage:
    """A Ray actor that owns one engine, and appends the result columns to each batch."""

    def __init__(self, config: EngineConfig, params: SamplingParams | None, column: str) -> None:
        self._llm = LLM(**vars(config))
        self._params = params
        self._column = column

    def __call__(self, table: Any) -> Any:
        import pyarrow as pa

        if self._column not in table.column_names:
            known = checks.nearest(self._column, table.column_names)
            raise ValueError(f"the data set has no column {self._column!r}; {known}")
        clashing = [name for name in _RESULT_COLUMNS if name in table.column_names]
        if clashing:
            raise ValueError(f"the data set has a column {clashing[0]!r} already; rename it")
        requests = ((_prompt(value), self._params) for value in table[self._column].to_pylist())
        results = dict(self._llm.generate_unordered(requests))
        rows = [_row(results[index]) for index in range(len(table))]
        types = (pa.string(), pa.list_(pa.int32()), pa.string(), pa.string())
        for index, (name, column_type) in enumerate(zip(_RESULT_COLUMNS, types, strict=True)):
            values = [row[index] for row in rows]
            table = table.append_column(name, pa.array(values, column_type))
        return table


def _prompt(value: Any) -> Any:
    return {"prompt_token_ids": value} if isinstance(value, list | np.ndarray) else value


def _row(result: RequestOutput | ValueError) -> tuple[str, list[int], str, str | None]:
    """One row's result columns. A refused prompt keeps its row, with the reason in `error`."""
    if isinstance(result, ValueError):
        return "", [], "error", str(result)
    (output,) = result.outputs
    error = str(output.stop_reason) if output.finish_reason == "error" else None
    return output.text, output.token_ids, str(output.finish_reason), error
