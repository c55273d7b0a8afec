"""Pipeline parallelism at run time: activations go to the next stage, tokens come from the last.

Every stage runs the same steps in the same order. Only the last has logits, so the others replace
what they sampled with its tokens when they process a step's outputs.
"""

from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from stepgraph.models.sharding.pipeline_parallel import PipelineBuffers
from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.engine.feature import Feature, OutputHandler, StepOutput
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.scheduler.scheduler import Scheduler
from stepgraph.runtime.scheduler.step import Step

_ACTIVATIONS_TAG = 0
_TOKENS_TAG = 1


class PipelineStage(Feature):
    """Owns this stage's sends and receives."""

    def __init__(self, stages: Group, buffers: PipelineBuffers, tables: SequenceTables) -> None:
        self._stages = stages
        self._buffers = buffers
        self._tables = tables
        self._is_last = buffers.send_buffer is None
        self._newest_tokens = np.zeros(len(tables.state.length), np.int32)  # by slot
        self._pending_sends: deque[tuple[Any, Tensor]] = deque()

    def before_step(self, step: Step) -> None:
        """Write the last stage's tokens over those that this stage sampled."""
        if self._is_last or not step.num_decodes:
            return
        slots = step.slots[: step.num_decodes]
        positions = step.start_positions[: step.num_decodes]
        self._tables.correct_tokens(slots, positions, self._newest_tokens[slots].tolist())

    def before_forward(self, step: Step, scheduler: Scheduler) -> None:
        if self._buffers.recv_buffer is None:
            return
        groups = self._stages.process_groups
        activations = self._buffers.recv_buffer[: step.num_tokens]
        received = activations
        if not groups.nccl and not activations.is_cpu:
            received = torch.empty_like(activations, device="cpu")
        previous_rank = self._stages.ranks[self._stages.index - 1]
        dist.recv(received, previous_rank, groups.nccl or groups.gloo, _ACTIVATIONS_TAG)
        activations.copy_(received)

    def after_step(self, step: Step) -> OutputHandler:
        if self._buffers.send_buffer is None:
            return self._send_tokens
        groups = self._stages.process_groups
        activations = self._buffers.send_buffer[: step.num_tokens]
        copy = activations.to(activations.device if groups.nccl else "cpu", copy=True)
        next_rank = self._stages.ranks[self._stages.index + 1]
        self._send(copy, next_rank, groups.nccl or groups.gloo, _ACTIVATIONS_TAG)
        return partial(self._receive_tokens, step)

    def on_idle(self) -> None:
        """The engine may be closed next, and a send that is dropped leaves its receiver waiting."""
        self._wait_for_sends(keep=0)

    def _send_tokens(self, output: StepOutput) -> None:
        for rank in self._stages.ranks[:-1]:
            tokens = torch.from_numpy(output.tokens.copy())
            self._send(tokens, rank, self._stages.process_groups.gloo, _TOKENS_TAG)

    def _receive_tokens(self, step: Step, output: StepOutput) -> None:
        gloo = self._stages.process_groups.gloo
        dist.recv(torch.from_numpy(output.tokens), self._stages.ranks[-1], gloo, _TOKENS_TAG)
        self._newest_tokens[step.slots] = output.tokens[:, 0].clip(min=0)

    def _send(self, tensor: Tensor, rank: int, group: Any, tag: int) -> None:
        """The tensor must live until the send is done, which it is once its step is processed."""
        self._pending_sends.append((dist.isend(tensor, rank, group, tag), tensor))
        sends_per_step = self._stages.size if tag == _TOKENS_TAG else 1
        self._wait_for_sends(keep=self._stages.size * sends_per_step)

    def _wait_for_sends(self, keep: int) -> None:
        while len(self._pending_sends) > keep:
            send, _ = self._pending_sends.popleft()
            send.wait()
