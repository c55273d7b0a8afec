"""From a step's hidden states to its requests' results, outside the step's graph."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stepgraph.models.layers.task_head import TaskHead
from stepgraph.models.pooling import PoolingConfig
from stepgraph.pooling_params import TOKEN_TASKS, PoolingParams
from stepgraph.runtime.engine.feature import Feature, OutputHandler, StepOutput
from stepgraph.runtime.pooling.activations import activate
from stepgraph.runtime.pooling.reduction import Reduction
from stepgraph.runtime.request import Sequence
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.runner.transfer import download, upload
from stepgraph.runtime.scheduler.step import Step


@dataclass(frozen=True)
class TokenSelection:
    """Which of a prompt's tokens count. Only a request that leaves some out has one."""

    num_skipped: int = 0
    """So many first tokens are not pooled."""
    is_kept: np.ndarray | None = None
    """[num_tokens] The tokens that a token task has rows for."""


_ALL_TOKENS = TokenSelection()


class Pooler(Feature):
    """Owns the running sequences by slot, and finishes a request with its prompt's last chunk."""

    def __init__(
        self,
        config: PoolingConfig,
        head: TaskHead,
        label_logits: Callable[[Tensor], Tensor] | None,
        buffers: StepBuffers,
    ) -> None:
        self._config = config
        self._on_tokens = head.on_tokens if len(head.on_tokens) else None
        self._on_pooled = label_logits or head.on_pooled
        self._buffers = buffers
        self._reduction = Reduction(config.modes, head.token_size, buffers)
        self._running: dict[int, Sequence] = {}

    def admit(self, sequence: Sequence) -> None:
        self._running[sequence.slot] = sequence

    def release(self, slot: int) -> None:
        self._running.pop(slot, None)

    def dummy_run(self) -> None:
        """Take the memory of the largest step, which is that of a token task."""
        self._token_results(self._token_vectors(self._buffers.limits.max_num_batched_tokens))

    def after_step(self, step: Step) -> OutputHandler:
        sequences = list(map(self._running.__getitem__, step.slots.tolist()))
        groups = _rows_by_params(sequences)
        is_token_task = [params.task in TOKEN_TASKS for params, _ in groups]
        vectors = self._token_vectors(step.num_tokens)
        by_token = np.zeros(0)
        by_row = np.zeros(0)
        if any(is_token_task):
            by_token = _download(self._token_results(vectors))
        if not all(is_token_task):
            pooled = self._reduction(vectors, len(sequences), self._skipped_tokens(sequences))
            by_row = _download(self._on_pooled(pooled))

        def finish_requests(output: StepOutput) -> None:
            is_last_chunk = step.is_sampling.tolist()
            for params, rows in groups:
                finished = [row for row in rows if is_last_chunk[row]]
                if params.task in TOKEN_TASKS:
                    _store_chunks(step, rows, sequences, by_token)
                    results = [self._kept_rows(sequences[row], params) for row in finished]
                else:
                    results = list(activate(by_row[finished], params, self._config))
                for row, result in zip(finished, results, strict=True):
                    sequence = sequences[row]
                    sequence.request.pooled = result
                    output.finished.append((sequence, "stop"))

        return finish_requests

    def _token_vectors(self, num_tokens: int) -> Tensor:
        hidden = self._buffers.hidden[:num_tokens]
        return self._on_tokens(hidden.float()) if self._on_tokens else hidden

    def _token_results(self, vectors: Tensor) -> Tensor:
        is_classified = "token_classify" in self._config.tasks
        return self._on_pooled(vectors.float()) if is_classified else vectors.float()

    def _skipped_tokens(self, sequences: list[Sequence]) -> Tensor | None:
        if self._config.pools_prompt:
            return None
        counts = np.array([_selection(sequence).num_skipped for sequence in sequences])
        return upload(counts, self._buffers.hidden.device)

    def _kept_rows(self, sequence: Sequence, params: PoolingParams) -> np.ndarray:
        rows = sequence.request.pooled
        assert rows is not None
        is_kept = _selection(sequence).is_kept
        return activate(rows if is_kept is None else rows[is_kept], params, self._config)


def _selection(sequence: Sequence) -> TokenSelection:
    return sequence.request.feature_state.get(Pooler, _ALL_TOKENS)


def _rows_by_params(sequences: list[Sequence]) -> list[tuple[PoolingParams, list[int]]]:
    """The prompts of a call mostly share one object."""
    groups: dict[int, tuple[PoolingParams, list[int]]] = {}
    for row, sequence in enumerate(sequences):
        params = sequence.request.pooling_params
        assert params
        if id(params) not in groups:
            groups[id(params)] = (params, [])
        groups[id(params)][1].append(row)
    return list(groups.values())


def _store_chunks(
    step: Step, rows: list[int], sequences: list[Sequence], by_token: np.ndarray
) -> None:
    chunks = list(step.prefill_chunks())
    for row in rows:
        _, first_token, position, length = chunks[row]
        request = sequences[row].request
        if position == 0:
            shape = (len(request.prompt_token_ids), by_token.shape[1])
            request.pooled = np.empty(shape, np.float32)
        assert request.pooled is not None
        request.pooled[position : position + length] = by_token[first_token : first_token + length]


def _download(results: Tensor) -> np.ndarray:
    return download(results.contiguous().view(torch.int32)).view(np.float32)
