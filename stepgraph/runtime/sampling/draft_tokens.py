"""A step's draft tokens, for stages that decide on the host."""

import numpy as np
import torch

from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.transfer import DeviceEvent, download, upload
from stepgraph.runtime.scheduler.scheduler import Step


class DraftTokens:
    """Owns a copy of the drafts that is queued before the forward, and read while that runs."""

    def __init__(self, tables: SequenceTables) -> None:
        self._tables = tables
        self._copy: tuple[np.ndarray, DeviceEvent] | None = None

    def fetch(self, step: Step) -> None:
        state = self._tables.state
        slots = upload(step.slots, state.tokens.device)[:, None]
        positions = state.length[slots] + torch.arange(
            step.decode_query_len - 1, device=slots.device
        )
        drafts = state.tokens[slots, positions.clamp(max=state.tokens.shape[1] - 1)]
        self._copy = download(drafts), DeviceEvent(slots.device)

    def wait(self, step: Step) -> np.ndarray:
        """[rows, width - 1]. Past a row's count, the ids are valid but stale."""
        if step.decode_query_len == 1:
            return np.zeros((len(step.slots), 0), np.int32)
        assert self._copy, "fetch comes first"
        drafts, arrival = self._copy
        arrival.wait()
        return drafts
