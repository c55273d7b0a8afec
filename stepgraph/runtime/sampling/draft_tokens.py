"""Copying a verify step's draft tokens to the host, for stages that work there."""

import numpy as np
import torch

from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.transfer import DeviceEvent, download, upload
from stepgraph.runtime.scheduler.step import Step


class DraftTokens:
    """Owns a host copy of the drafts. It is queued before the forward and read while that runs."""

    def __init__(self, tables: SequenceTables) -> None:
        self._tables = tables
        self._pending: tuple[np.ndarray, DeviceEvent] | None = None

    def fetch(self, step: Step) -> None:
        """Queue the copy, without waiting for it."""
        state = self._tables.state
        device = state.tokens.device
        slots = upload(step.slots, device)[:, None]
        draft_offsets = torch.arange(step.decode_query_len - 1, device=device)
        positions = (state.length[slots] + draft_offsets).clamp(max=state.tokens.shape[1] - 1)
        drafts = download(state.tokens[slots, positions])
        self._pending = (drafts, DeviceEvent(device))

    def wait(self, step: Step) -> np.ndarray:
        """[rows, decode_query_len - 1]. Past a row's own drafts, the ids are valid but stale."""
        if step.decode_query_len == 1:
            return np.zeros((len(step.slots), 0), np.int32)
        assert self._pending, "fetch comes first"
        drafts, copied = self._pending
        copied.wait()
        return drafts
