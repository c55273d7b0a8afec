"""Loading weights in a thread. A trace needs only their shapes, so it can run meanwhile."""

import itertools
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from torch import Tensor, nn

from stepgraph.models.backbone import Backbone
from stepgraph.models.loading import weights
from stepgraph.runtime.planning.plan import Plan

_HEAD_START_SECONDS = 0.5
"""A checkpoint that does not fit its config shows that at once, and need not wait for a compile."""
_CANCEL_SECONDS = 3.0
"""Time to finish one tensor: the process would abort if it exited with the thread inside torch."""


class BackgroundLoad:
    """Owns the thread that fills a model's weights. They are allocated when it is made."""

    def __init__(
        self,
        model: Backbone,
        tensors: Iterable[tuple[str, Tensor]],
        plan: Plan,
        device_scope: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._model = model
        self._is_cancelled = False
        self._error: BaseException | None = None
        self._untied_head: nn.Parameter | None = None
        wanted = itertools.takewhile(lambda _: not self._is_cancelled, tensors)

        def fill() -> None:
            try:
                with device_scope():
                    self._untied_head = weights.fill_weights(model, wanted)
            except BaseException as error:
                self._error = error

        weights.allocate_weights(model, plan.device, plan.dtype, {})
        # A daemon, so that Ctrl-C need not wait for a download.
        self._thread = threading.Thread(target=fill, name="stepgraph weights", daemon=True)

    def __enter__(self) -> "BackgroundLoad":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_cancelled = True
        self._thread.join(_CANCEL_SECONDS)

    def give_head_start(self) -> None:
        self._wait(_HEAD_START_SECONDS)

    def finish(self) -> None:
        """The model's modules change only here, never under a trace."""
        self._wait(None)
        weights.untie_head(self._model, self._untied_head)
        self._model.finish_loading()

    def _wait(self, seconds: float | None) -> None:
        self._thread.join(seconds)
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback holds the weights
