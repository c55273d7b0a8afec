"""All that the host tells the device about a step, in one buffer whose address never changes."""

import numpy as np
from torch import Tensor

from stepgraph.kernels.batch import History, SlotState
from stepgraph.kernels.platforms import Platform
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.transfer import PinnedRing, upload
from stepgraph.runtime.scheduler.scheduler import Step


class SequenceTables:
    """The device's copy of each sequence, kept current by diffs."""

    def __init__(self, memory: SlotMemory, limits: Limits) -> None:
        self._tokens = memory.table(limits.token_table_width)
        self._max_model_len = limits.max_model_len
        self._length, self._computed = memory.table(), memory.table()
        widths = [limits.max_blocks] * len(limits.windows)
        widths += [limits.cross_attention_blocks] if limits.cross_attention_blocks else []
        # The scheduler counts columns across all groups, but compiled code wants whole tensors.
        self._blocks = [memory.table(width) for width in widths]
        self._column_starts = np.concatenate([x.start + np.arange(x.width) for x in self._blocks])
        self._column_strides = np.repeat(widths, widths)
        self._prompt_length, self._memory = memory.table(), memory

    @property
    def history(self) -> History:
        return History(self._tokens.data[:, : self._max_model_len], self._prompt_length.data)

    @property
    def state(self) -> SlotState:
        return SlotState(self._tokens.data, self._length.data, self._computed.data)

    @property
    def block_tables(self) -> tuple[Tensor, ...]:
        return tuple(table.data for table in self._blocks)

    def correct_tokens(self, slots: np.ndarray, positions: np.ndarray, tokens: list[int]) -> None:
        self._tokens.set_cells(slots, positions, tokens)

    def update(self, step: Step) -> None:
        for admission in step.admitted:
            sequence = admission.sequence
            self._tokens.set_row(sequence.slot, sequence.tokens)
            self._length.set(sequence.slot, len(sequence.tokens))
            self._prompt_length.set(sequence.slot, sequence.prompt_length)
            self._computed.set(sequence.slot, admission.cached_tokens)
        if step.new_blocks:
            slots, columns, blocks = step.new_blocks
            addresses = self._column_starts[columns] + slots * self._column_strides[columns]
            self._memory.write_many(addresses, blocks)


class Packet:
    """Two lists of int32 pairs, each after a line with its length.

    `schedule` has a (slot, token count) for each row, and `writes` an (address, value) for each
    diff of the slot memory.
    """

    def __init__(
        self, memory: SlotMemory, tables: SequenceTables, limits: Limits, platform: Platform
    ) -> None:
        self._memory, self._tables, self._platform = memory, tables, platform
        self._writes_at = -(-(1 + limits.max_num_seqs) // 2) * 2  # kernels want 16-byte alignment
        self._room = 2 * limits.max_num_batched_tokens + 4 * limits.max_num_seqs
        buffer = memory.data.new_zeros((self._writes_at + 1 + self._room, 2))
        self._ring = PinnedRing(buffer, limits.steps_in_flight)
        self.schedule, self._writes = buffer[: self._writes_at], buffer[self._writes_at :]

    def send(self, step: Step) -> None:
        self._tables.update(step)
        staged, rows = self._ring.advance(), len(step.slots)
        staged[0, 0] = rows
        staged[1 : 1 + rows, 0], staged[1 : 1 + rows, 1] = step.slots, step.query_lens
        staged[self._writes_at, 0] = count = 0
        if writes := self._memory.take_writes():
            if len(writes[0]) <= self._room:
                count = _list_writes(staged[self._writes_at :], *writes)
            else:
                self._apply_ahead(*writes)
        self._ring.send(self._writes_at + 1 + count)

    def clear(self) -> None:
        """Make it a step of nothing but padding, which changes no state."""
        self.schedule[0].zero_()
        self._writes[0].zero_()

    def discard_writes(self) -> None:
        self._memory.take_writes()

    def apply(self) -> None:
        self._platform.apply_writes(self._memory.data, self._writes)

    def _apply_ahead(self, addresses: np.ndarray, values: np.ndarray) -> None:
        """Long cached prompts can bring more diffs than a packet holds."""
        lines = np.zeros((1 + len(addresses), 2), np.int32)
        _list_writes(lines, addresses, values)
        self._platform.apply_writes(self._memory.data, upload(lines, self._memory.data.device))


def _list_writes(lines: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> int:
    lines[0, 0] = count = len(addresses)
    lines[1 : 1 + count, 0], lines[1 : 1 + count, 1] = addresses, values
    return count
