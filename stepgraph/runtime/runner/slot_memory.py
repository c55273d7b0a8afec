"""State that lives on the device by slot, and that the host changes only by sending diffs.

All tables are views of one int32 tensor, so a diff is an (address, value) pair and one kernel
applies the diffs of every feature.
"""

import struct

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

_ALIGNMENT = 32
_MAX_WORDS = 2**31


class SlotMemory:
    data: Tensor

    def __init__(self, num_slots: int) -> None:
        self.num_slots, self.words = num_slots, 0
        self._tables: list[Table] = []
        self._addresses: list[int] = []
        self._values: list[int] = []
        self._runs: list[tuple[np.ndarray, ArrayLike]] = []

    def table(self, width: int | None = None, dtype: torch.dtype = torch.int32) -> "Table":
        """Declare a [slots] or [slots, width] table of int32 or float32, before `allocate`."""
        table = Table(self, self.words, width, dtype)
        self._tables.append(table)
        self.words += -(-self.num_slots * table.width // _ALIGNMENT) * _ALIGNMENT
        if self.words > _MAX_WORDS:
            raise ValueError("max_num_seqs * max_model_len is too large; lower one of them")
        return table

    def allocate(self, device: torch.device) -> None:
        if device.type == "cpu":  # NumPy's zeros take no memory until they are written
            self.data = torch.from_numpy(np.zeros(self.words, np.int32))
        else:
            self.data = torch.zeros(self.words, dtype=torch.int32, device=device)
        for table in self._tables:
            words = self.data[table.start : table.start + self.num_slots * table.width]
            table.data = words.view(table.dtype).view(table.shape)

    def write(self, address: int, value: int) -> None:
        self._addresses.append(address)
        self._values.append(value)

    def write_many(self, addresses: np.ndarray, values: ArrayLike) -> None:
        self._runs.append((addresses, values))

    def take_writes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The addresses and values written since the last call. No address may occur twice."""
        if self._addresses:
            self._runs.append((np.array(self._addresses), self._values))
        runs, self._runs, self._addresses, self._values = self._runs, [], [], []
        if not runs:
            return None
        return np.concatenate([run[0] for run in runs]), np.concatenate([run[1] for run in runs])


class Table:
    data: Tensor

    def __init__(
        self, memory: SlotMemory, start: int, width: int | None, dtype: torch.dtype
    ) -> None:
        self._memory, self.start, self.width, self.dtype = memory, start, width or 1, dtype
        self.shape = (memory.num_slots,) if width is None else (memory.num_slots, width)

    def set(self, slot: int, value: float) -> None:
        if self.dtype is torch.float32:
            (value,) = struct.unpack("i", struct.pack("f", value))
        self._memory.write(self.start + slot * self.width, int(value))

    def set_row(self, slot: int, values: ArrayLike) -> None:
        """Write the start of a slot's row, and leave the rest."""
        kind = np.float32 if self.dtype is torch.float32 else np.int32
        words = np.asarray(values, kind).view(np.int32)
        if len(words) > self.width:
            raise IndexError(f"{len(words)} values do not fit in a row of {self.width}")
        first = self.start + slot * self.width
        self._memory.write_many(np.arange(first, first + len(words)), words)

    def set_cells(self, slots: np.ndarray, columns: np.ndarray, values: list[int]) -> None:
        self._memory.write_many(self.start + slots * self.width + columns, values)
