"""One stage's traffic: the residual stream goes on to the next, and tokens come back from the last.

Every stage runs the same steps in the same order. All but the last sample from nothing, and take
the last one's tokens when the step lands.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.models.sharding.pipeline_parallel import PipelineBuffers
from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.engine.feature import Feature, OutputHandler, Settle
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.scheduler.scheduler import Step

_STREAM, _TOKENS = range(2)


class PipelineStage(Feature):
    def __init__(
        self,
        stages: Group,
        pipeline_buffers: PipelineBuffers,
        tables: SequenceTables,
        arriving: Callable[[], np.ndarray],
    ) -> None:
        """`arriving` gives the array that the newest step's tokens will arrive in."""
        self._stages, self._buffers, self._tables, self._arriving = (
            stages,
            pipeline_buffers,
            tables,
            arriving,
        )
        self._newest = np.zeros(len(tables.state.length), np.int32)
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def before_step(self, step: Step) -> None:
        if self._buffers.send_buffer is not None and step.num_decodes:
            slots, starts = step.slots[: step.num_decodes], step.start_positions[: step.num_decodes]
            self._tables.correct_tokens(slots, starts, self._newest[slots].tolist())

    def before_forward(self, step: Step, settle: Settle) -> None:
        if (recv_buffer := self._buffers.recv_buffer) is not None:
            stages, rows = self._stages, recv_buffer[: step.num_tokens]
            source, (_, host, card) = stages.ranks[stages.index - 1], stages.channels
            received = rows if card or rows.is_cpu else torch.empty_like(rows, device="cpu")
            dist.recv(received, source, card or host, _STREAM)
            rows.copy_(received)

    def after_step(self, step: Step) -> OutputHandler | None:
        stages, tokens = self._stages, torch.from_numpy(self._arriving())
        if (send_buffer := self._buffers.send_buffer) is not None:
            _, host, card = stages.channels
            rows = send_buffer[: step.num_tokens].to(
                send_buffer.device if card else "cpu", copy=True
            )
            self._send(rows, stages.ranks[stages.index + 1], card or host, _STREAM)
            return partial(self._receive_tokens, step, tokens)
        return partial(self._send_tokens, tokens)

    def on_idle(self, settle: Settle) -> None:
        """The engine may be closed next, and a send that is dropped leaves its receiver waiting."""
        settle()
        while self._sends:
            self._sends.popleft()[0].wait()

    def _send_tokens(self, tokens: Tensor) -> None:
        for rank in self._stages.ranks[:-1]:
            self._send(tokens.clone(), rank, self._stages.channels.host, _TOKENS)

    def _receive_tokens(self, step: Step, tokens: Tensor) -> None:
        dist.recv(tokens, self._stages.ranks[-1], self._stages.channels.host, _TOKENS)
        self._newest[step.slots] = tokens.numpy().clip(min=0)

    def _send(self, tensor: Tensor, rank: int, group: Any, tag: int) -> None:
        """A send must be kept until it is done, and those of steps that have landed are."""
        self._sends.append((dist.isend(tensor, rank, group, tag), tensor))
        while len(self._sends) > self._stages.size ** (2 if tag == _TOKENS else 1):
            self._sends.popleft()[0].wait()
