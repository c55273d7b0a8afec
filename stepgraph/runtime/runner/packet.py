"""The packet: all that the host tells the device about a step, in one fixed-address buffer."""

import numpy as np
from torch import Tensor

from stepgraph.kernels.batch import History, SlotState
from stepgraph.kernels.host_math import round_up
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.recurrent.work import SLOT_FIELDS
from stepgraph.runtime.cache.config import KVCacheConfig
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.runner.transfer import PinnedRing, upload
from stepgraph.runtime.scheduler.step import Step


class SequenceTables:
    """Owns the device's copy of each slot's tokens, lengths and block tables.

    The host writes only what an admission or a new block changes. Kernels append sampled tokens.
    """

    def __init__(self, memory: SlotMemory, cache_config: KVCacheConfig) -> None:
        limits = cache_config.limits
        self._memory = memory
        self._max_model_len = limits.max_model_len
        self._tokens = memory.table(limits.token_table_width)
        self._lengths = memory.table()
        self._num_computed = memory.table()
        widths = [manager.table_width for manager in cache_config.managers]
        self._block_tables = [memory.table(width) for width in widths]
        self._prompt_lengths = memory.table()
        self._slot_entries = memory.table(SLOT_FIELDS) if cache_config.has_recurrent_state else None
        self._encoder_lens = memory.table() if cache_config.has_cross_attention else None
        # Compiled code needs a tensor for each group, but the scheduler numbers columns across all
        # groups. These give each such column's address in slot 0, and its stride between slots.
        starts = [table.start + np.arange(table.width) for table in self._block_tables]
        self._column_starts = np.concatenate(starts) if starts else np.zeros(0, np.int64)
        self._column_strides = np.repeat(widths, widths)

    @property
    def history(self) -> History:
        return History(self._tokens.data[:, : self._max_model_len], self._prompt_lengths.data)

    @property
    def state(self) -> SlotState:
        return SlotState(self._tokens.data, self._lengths.data, self._num_computed.data)

    @property
    def block_tables(self) -> tuple[Tensor, ...]:
        return tuple(table.data for table in self._block_tables)

    @property
    def slot_entries(self) -> Tensor | None:
        """Each slot's `SlotEntries` and snapshots, for a model with recurrent layers."""
        return self._slot_entries.data if self._slot_entries else None

    @property
    def encoder_lens(self) -> Tensor | None:
        return self._encoder_lens.data if self._encoder_lens else None

    def correct_tokens(self, slots: np.ndarray, positions: np.ndarray, tokens: list[int]) -> None:
        """Overwrite tokens, for a pipeline stage that does not sample them itself."""
        self._tokens.set_cells(slots, positions, tokens)

    def update(self, step: Step) -> None:
        """Queue the writes for a step's admitted sequences and new blocks."""
        for scheduled in step.admitted:
            sequence = scheduled.sequence
            self._tokens.set_row(sequence.slot, sequence.tokens)
            self._lengths.set(sequence.slot, len(sequence.tokens))
            self._prompt_lengths.set(sequence.slot, sequence.prompt_length)
            self._num_computed.set(sequence.slot, scheduled.cached_tokens)
            if self._encoder_lens:
                self._encoder_lens.set(sequence.slot, sequence.request.num_encoder_tokens)
        if step.new_blocks:
            slots, columns, blocks = step.new_blocks
            addresses = self._column_starts[columns] + slots * self._column_strides[columns]
            self._memory.write_many(addresses, blocks)
        if self._slot_entries and step.state_updates:
            for slot, fields in step.state_updates.items():
                self._slot_entries.set_row(slot, fields)


class Packet:
    """Owns the buffer that takes a step to the device in one copy, where a CUDA graph reads it.

    The buffer holds two lists of int32 pairs. Each starts with a header pair: (length, unused).

    - `schedule`: (slot, query length) for each row of the step.
    - The writes: (address, value) for each change to the slot memory.
    """

    def __init__(
        self, memory: SlotMemory, tables: SequenceTables, limits: Limits, platform: Platform
    ) -> None:
        self._memory = memory
        self._tables = tables
        self._platform = platform
        # Rounded up to an even number of pairs, because kernels want 16-byte alignment.
        self._writes_start = round_up(1 + limits.max_num_seqs, 2)
        self._max_writes = 2 * limits.max_num_batched_tokens + 4 * limits.max_num_seqs
        buffer = memory.data.new_zeros((self._writes_start + 1 + self._max_writes, 2))
        self._ring = PinnedRing(buffer, limits.max_steps_in_flight)
        self.schedule = buffer[: self._writes_start]
        self._writes = buffer[self._writes_start :]
        self._on_device: tuple[bytes, bytes] | None = None
        """The slots and query lengths of the packet there, if the next step could use it again."""

    def send(self, step: Step) -> None:
        """Start copying a step's schedule, and all queued writes, to the device."""
        self._tables.update(step)
        writes = self._memory.take_writes()
        # Most decode steps repeat the one before, and a copy between two graphs idles the GPU.
        # In a verify step, a drafter may change the device's schedule.
        is_reusable = not writes and step.decode_query_len == 1
        content = (step.slots.tobytes(), step.query_lens.tobytes()) if is_reusable else None
        if content and content == self._on_device:
            return
        self._on_device = None

        staged = self._ring.advance()
        num_rows = len(step.slots)
        staged[0, 0] = num_rows
        staged[1 : 1 + num_rows, 0] = step.slots
        staged[1 : 1 + num_rows, 1] = step.query_lens

        num_writes = 0
        staged[self._writes_start, 0] = 0
        if writes:
            addresses, values = writes
            if len(addresses) <= self._max_writes:
                num_writes = len(addresses)
                _pack_writes(staged[self._writes_start :], addresses, values)
            else:
                self._apply_separately(addresses, values)
        self._ring.send(self._writes_start + 1 + num_writes)
        self._on_device = content

    def clear(self) -> None:
        """Make it a step of nothing but padding, which changes no state."""
        self._on_device = None
        self.schedule[0].zero_()
        self._writes[0].zero_()

    def discard_writes(self) -> None:
        self._memory.take_writes()

    def apply(self) -> None:
        """Launch the kernel that applies the packet's writes to the slot memory."""
        self._platform.apply_writes(self._memory.data, self._writes)

    def _apply_separately(self, addresses: np.ndarray, values: np.ndarray) -> None:
        """For more writes than a packet holds, which long prompts can bring."""
        pairs = np.zeros((1 + len(addresses), 2), np.int32)
        _pack_writes(pairs, addresses, values)
        self._platform.apply_writes(self._memory.data, upload(pairs, self._memory.data.device))


def _pack_writes(pairs: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
    num_writes = len(addresses)
    pairs[0, 0] = num_writes
    pairs[1 : 1 + num_writes, 0] = addresses
    pairs[1 : 1 + num_writes, 1] = values
