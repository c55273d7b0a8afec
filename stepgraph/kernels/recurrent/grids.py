"""The grids of the recurrent kernels.

A mixed step's graph has room for many more rows and chunks than it usually has, and every idle
program costs time. So its grids are bounded, and their programs loop over the work.
"""

from stepgraph.kernels.host_math import cdiv
from stepgraph.kernels.recurrent.calls import StateWork

_MIXED_STEP_PROGRAMS = 2048


def programs_for_decodes(work: StateWork, programs_per_row: int) -> int:
    num_rows = len(work.rows) - 1
    return num_rows if work.is_decode_step else _bounded(num_rows, programs_per_row)


def programs_for_prefills(work: StateWork, programs_per_row: int) -> int:
    """Fewer, since a step seldom has many prefill rows, and these programs are large."""
    return _bounded(len(work.rows) - 1, 2 * programs_per_row)


def programs_for_chunks(work: StateWork, programs_per_chunk: int) -> int:
    return _bounded(len(work.chunks) - 1, programs_per_chunk)


def _bounded(num_items: int, programs_per_item: int) -> int:
    return min(num_items, cdiv(_MIXED_STEP_PROGRAMS, programs_per_item))
