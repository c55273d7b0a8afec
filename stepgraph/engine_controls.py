"""The methods that `LLM` and `LLMEngine` share: all but those that run requests."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from typing import Any, TextIO, TypeVar

import torch

from stepgraph.config import checks
from stepgraph.metrics import Metric, merge_reports
from stepgraph.runtime.client import EngineClient
from stepgraph.runtime.executors.executor import Executor, Method
from stepgraph.runtime.text.tokenizer import require_tokenizer

_Result = TypeVar("_Result")


class EngineControls:
    """A base class. The engine lives as long as any object that holds its client."""

    _client: EngineClient

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return require_tokenizer(self.executor.tokenizer()).of_transformers()

    def get_supported_tasks(self) -> tuple[str, ...]:
        """A pooling model's, the default first. Else "generate", and perhaps "transcription"."""
        return self.executor.info.tasks

    @property
    def max_model_len(self) -> int:
        """The most tokens of a prompt and its output together."""
        return self.executor.info.max_model_len

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget all cached prefixes. Returns True, as vLLM's does when it succeeds.

        Args:
            reset_running_requests: Have running requests compute their tokens again too.
            reset_connector: Refused if there is a KV connector, whose store cannot be cleared.
        """
        self.executor.collective_rpc("reset_prefix_cache", reset_running_requests, reset_connector)
        return True

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back. `level` 1 keeps the weights on the host; 2 drops them."""
        self.executor.collective_rpc("sleep", level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back the memory that `tags` names: "weights", "kv_cache", or by default both."""
        self.executor.collective_rpc("wake_up", tags)

    def is_sleeping(self) -> bool:
        """Whether any of the memory that `sleep` gave back has yet to be taken again."""
        return self.executor.collective_rpc("is_sleeping")[0]

    def load_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]
    ) -> None:
        """Overwrite some or all weights in place. `weights` has their Hugging Face names."""
        self.executor.collective_rpc("load_weights", weights)

    def reload_weights(self, path: str | os.PathLike[str] | None = None) -> None:
        """Read all weights from the checkpoint at `path`: by default, the last one that was read.

        Without `path`, weights that `load_weights` has written since a level-2 sleep are kept.
        """
        self.executor.collective_rpc("reload_weights", path)

    def update_config(self, overrides: Mapping[str, Any]) -> None:
        """Make `reload_weights` read the "model", "revision" or "load_format" in `overrides`."""
        self.executor.collective_rpc("update_config", overrides)

    def collective_rpc(
        self,
        method: Method,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of each rank's worker. Returns each rank's result.

        Args:
            method: Its name, or a function whose first argument is the worker.
            timeout: Raise a `TimeoutError` after so many seconds. The call itself goes on.
            args, kwargs: The method's arguments.
        """
        if not (isinstance(method, str) or callable(method)):
            checks.refuse("method", "a name or a function", method)
        arguments = checks.listed("args", args)
        keywords = checks.mapping("kwargs", kwargs or {})

        def call() -> list[Any]:
            return self.executor.collective_rpc(method, *arguments, **keywords)

        if timeout is None:
            return call()
        return _call_within(checks.number("timeout", timeout, 0, 1e9, above=True), call)

    def apply_model(self, func: Callable[[torch.nn.Module], _Result]) -> list[_Result]:
        """Call `func` on each rank's part of the model. It may write to the weights in place."""
        if not callable(func):
            checks.refuse("func", "a function", func)
        return self.executor.collective_rpc("apply_model", func)

    def scale_elastic_ep(self, new_data_parallel_size: int, drain_timeout: float = 300) -> None:
        """Change the number of replicas. Requests go on, and a failure leaves the old replicas.

        Args:
            new_data_parallel_size: The number to have.
            drain_timeout: How many seconds the replicas that leave get to finish their requests.
                After that it raises a `TimeoutError`, and they stay.
        """
        self._client.scale(new_data_parallel_size, drain_timeout)

    def get_metrics(self) -> list[Metric]:
        """The counters, gauges and latency histograms of all replicas together."""
        reports = self.executor.collective_rpc("metrics")
        return merge_reports(reports, self._client.config.ranks_per_replica)

    def warmup(self) -> None:
        """Compile every kernel and capture every graph now, not when a step first needs it."""
        self.executor.collective_rpc("warm_up")

    def explain(self, file: TextIO | None = None) -> None:
        """Print to `file` what was chosen and why, what was compiled and captured, and its cost."""
        print(self.executor.collective_rpc("explain")[0], file=file)

    def close(self) -> None:
        """Give all memory back. Dropping the last reference does too."""
        self._client.close()

    def __repr__(self) -> str:
        client = getattr(self, "_client", None)  # a debugger also asks while `__init__` runs
        return f"<{type(self).__name__} {client.describe() if client else 'not loaded'}>"

    @property
    def executor(self) -> Executor[Any]:
        """What runs the requests. For the project's own tests and benchmarks: it may change."""
        return self._client.executor


def _call_within(seconds: float, call: Callable[[], _Result]) -> _Result:
    """In another thread, since a call that has begun cannot be stopped safely."""
    # Each thread has its own device, stream and grad mode. A stream selects its device too.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    has_grad = torch.is_grad_enabled()
    result: futures.Future[_Result] = futures.Future()

    def run() -> None:
        try:
            if stream is not None:
                torch.cuda.set_stream(stream)
            with torch.set_grad_enabled(has_grad):
                result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="stepgraph-rpc", daemon=True).start()
    if not futures.wait([result], seconds).done:
        raise TimeoutError(f"collective_rpc has not returned in timeout={seconds:g} seconds")
    return result.result()
