"""State that lives on the device by slot, and that the host changes only by sending writes.

All tables are views of one int32 tensor, so a write is an (address, value) pair and one kernel
applies the writes of every feature.
"""

import struct

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stepgraph.kernels.host_math import round_up

_ALIGNMENT_WORDS = 32
_MAX_WORDS = 2**31  # addresses are int32


class SlotMemory:
    """Owns the tensor behind all tables, and the writes that the next packet will carry."""

    data: Tensor  # [num_words] int32

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._num_words = 0
        self._tables: list[Table] = []
        self._addresses: list[int] = []
        self._values: list[int] = []
        self._array_writes: list[tuple[np.ndarray, ArrayLike]] = []
        self._range_writes: list[tuple[int, np.ndarray]] = []

    def table(self, width: int | None = None, dtype: torch.dtype = torch.int32) -> "Table":
        """Declare a [num_slots] or [num_slots, width] int32 or float32 table, before `allocate`."""
        table = Table(self, self._num_words, width, dtype)
        self._tables.append(table)
        table_words = self.num_slots * table.width
        self._num_words += round_up(table_words, _ALIGNMENT_WORDS)
        if self._num_words > _MAX_WORDS:
            raise ValueError("max_num_seqs * max_model_len is too large; lower one of them")
        return table

    def allocate(self, device: torch.device) -> None:
        if device.type == "cpu":  # NumPy's zeros take no memory until they are written
            self.data = torch.from_numpy(np.zeros(self._num_words, np.int32))
        else:
            self.data = torch.zeros(self._num_words, dtype=torch.int32, device=device)
        for table in self._tables:
            words = self.data[table.start : table.start + self.num_slots * table.width]
            table.data = words.view(table.dtype).view(table.shape)

    def write(self, address: int, value: int) -> None:
        self._addresses.append(address)
        self._values.append(value)

    def write_many(self, addresses: np.ndarray, values: ArrayLike) -> None:
        self._array_writes.append((addresses, values))

    def write_range(self, first: int, words: np.ndarray) -> None:
        self._range_writes.append((first, words))

    def take_writes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The addresses and values written since the last call. No address may occur twice."""
        if self._addresses:
            self._array_writes.append((np.array(self._addresses), self._values))
            self._addresses = []
            self._values = []
        if self._range_writes:
            self._array_writes.append(_joined(self._range_writes))
            self._range_writes = []
        if not self._array_writes:
            return None
        pending = self._array_writes
        self._array_writes = []
        all_addresses = np.concatenate([addresses for addresses, _ in pending])
        all_values = np.concatenate([values for _, values in pending])
        return all_addresses, all_values


class Table:
    """A view of the slot memory with a row for each slot. Its setters only queue writes."""

    data: Tensor  # [num_slots] or [num_slots, width]

    def __init__(
        self, memory: SlotMemory, start: int, width: int | None, dtype: torch.dtype
    ) -> None:
        self._memory = memory
        self.start = start
        self.width = width or 1
        self.dtype = dtype
        self.shape = (memory.num_slots,) if width is None else (memory.num_slots, width)

    def set(self, slot: int, value: float) -> None:
        if self.dtype is torch.float32:
            (value,) = struct.unpack("i", struct.pack("f", value))  # the same bits, as an int
        self._memory.write(self.start + slot * self.width, int(value))

    def set_row(self, slot: int, values: ArrayLike) -> None:
        """Write the start of a slot's row, and leave the rest."""
        numpy_dtype = np.float32 if self.dtype is torch.float32 else np.int32
        words = np.asarray(values, numpy_dtype).view(np.int32)
        if len(words) > self.width:
            raise IndexError(f"{len(words)} values do not fit in a row of {self.width}")
        self._memory.write_range(self.start + slot * self.width, words)

    def set_cells(self, slots: np.ndarray, columns: np.ndarray, values: list[int]) -> None:
        self._memory.write_many(self.start + slots * self.width + columns, values)


def _joined(ranges: list[tuple[int, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Their addresses and values, in a few NumPy calls however many sequences a step admits."""
    lengths = np.array([len(words) for _, words in ranges])
    values = np.concatenate([words for _, words in ranges])
    first_addresses = np.array([first for first, _ in ranges])
    first_indices = lengths.cumsum() - lengths
    return np.arange(len(values)) + (first_addresses - first_indices).repeat(lengths), values
