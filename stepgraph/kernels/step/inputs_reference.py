"""The PyTorch reference for a step's bookkeeping on the device.

`apply_writes` applies the host's changes to the per-sequence state, `prepare_inputs` builds a
step's inputs from that state, and `commit_step` appends the sampled tokens to it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph.kernels.attention.work_lists import target_num_splits_of
from stepgraph.kernels.batch import (
    MIN_SPLIT_TOKENS,
    PREFILL_TILE,
    Batch,
    DecodeItem,
    PrefillItem,
    PrefixRow,
    Row,
    SampleRows,
    SlotState,
)
from stepgraph.kernels.host_math import cdiv, round_up


def apply_writes(memory: Tensor, writes: Tensor) -> None:
    """Store the (address, value) pairs of `writes`. They follow a header that holds their count."""
    num_writes = int(writes[0, 0])
    addresses, values = writes[1 : 1 + num_writes].unbind(1)
    memory[addresses] = values


def prepare_inputs(
    schedule: Tensor,
    state: SlotState,
    tokens: Tensor,
    batch: Batch,
    draws: SampleRows,
    last: Tensor,
) -> None:
    """Fill the input ids `tokens`, `batch`, the rows to sample `draws`, and `last`.

    `schedule` has a header with the row count, then a `ScheduleEntry` for each row. `last` gets the
    index of each row's last token.
    """
    num_scheduled = int(schedule[0, 0])
    slots, query_lens = schedule[1 : 1 + num_scheduled].unbind(1)
    row_ends = query_lens.cumsum(0, dtype=torch.int32)
    seq_lens = state.computed[slots] + query_lens

    token_slots = slots.repeat_interleave(query_lens)
    offsets = (seq_lens - row_ends).repeat_interleave(query_lens)
    positions = torch.arange(len(token_slots), device=tokens.device) + offsets

    fill(tokens, state.tokens[token_slots, positions], padding=0)
    fill(batch.positions, positions, padding=0)
    fill(batch.owners, token_slots, padding=-1)
    first_tokens = row_ends - query_lens
    fill(batch.rows, torch.stack([slots, first_tokens, query_lens, seq_lens], 1), padding=0)
    # A row samples only if it reaches the last known token, unlike an early prefill chunk.
    fill(draws.slots, torch.where(seq_lens == state.length[slots], slots, -1), padding=-1)
    fill(draws.positions, seq_lens, padding=0)
    fill(last, row_ends - 1, padding=0)

    rows = [Row(*fields) for fields in batch.rows[:num_scheduled].tolist()]
    write_decode_work(batch, {index: row for index, row in enumerate(rows) if row.query_len == 1})
    _write_prefill_work(batch, [row for row in rows if row.query_len > 1])


def commit_step(state: SlotState, rows: Tensor, draws: SampleRows, sampled: Tensor) -> None:
    """Count the rows' tokens as computed, and append the samples. A failed one appends 0."""
    slots, _, query_lens, seq_lens = rows.unbind(1)
    is_scheduled = query_lens > 0
    state.computed[slots[is_scheduled]] = seq_lens[is_scheduled]

    has_sample = draws.slots >= 0
    sample_slots = draws.slots[has_sample]
    positions = draws.positions[has_sample]
    state.tokens[sample_slots, positions] = sampled[has_sample].clamp(min=0)
    state.length[sample_slots] = positions + 1


def fill(buffer: Tensor, values: Tensor, padding: int) -> None:
    buffer[: len(values)] = values
    buffer[len(values) :] = padding


def write_decode_work(batch: Batch, rows: dict[int, Row]) -> None:
    """Plan split-KV attention: cut decode or verify rows, by index, into splits of similar length.

    The splits start after a row's shared prefix. A row is split as if it had no drafts, and its
    last split is then extended to cover them.
    """
    prefixes = read_prefix_rows(batch)
    seq_lens = {index: row.seq_len - row.query_len + 1 for index, row in rows.items()}
    own_lens = {index: seq_lens[index] - prefixes[index].shared_len for index in rows}
    longest = max_split_len(list(own_lens.values()), target_num_splits_of(batch))
    items = []
    first_partial = 0
    for index, row in rows.items():
        prefix = prefixes[index]
        num_splits = cdiv(own_lens[index], longest)
        split_len = round_up(cdiv(own_lens[index], num_splits), MIN_SPLIT_TOKENS)
        for split in range(num_splits):
            kv_start = prefix.shared_len + split * split_len
            item = DecodeItem(
                first_token=row.first_token,
                slot=row.slot,
                kv_start=kv_start,
                kv_end=row.seq_len if split == num_splits - 1 else kv_start + split_len,
                seq_len=seq_lens[index],
                split=split,
                num_splits=num_splits,
                first_partial=first_partial,
                first_prefix_partial=prefix.first_partial,
                num_prefix_partials=prefix.num_partials if split == 0 else 0,
            )
            items.append(item)
        if num_splits > 1:  # a row of one split stores no partial result
            first_partial += num_splits
    _write_work_list(batch.decode_work, items)


def max_split_len(lens: Sequence[int], target_num_splits: int) -> int:
    """An even share of all the keys, or up to half as much again if that meets the target.

    Each row rounds its number of splits up. Those beyond the target would run as a second wave, on
    a mostly idle GPU. Short rows do not count, since they soon make room.
    """
    even_share = max(cdiv(sum(lens), target_num_splits), 1)
    long_lens = [length for length in lens if 4 * length > even_share]
    candidates = [round_up(even_share * eighths // 8, MIN_SPLIT_TOKENS) for eighths in range(8, 13)]
    for candidate in candidates:
        if sum(cdiv(length, candidate) for length in long_lens) <= target_num_splits:
            return candidate
    return candidates[0]


def read_prefix_rows(batch: Batch) -> list[PrefixRow]:
    """One for each of the batch's rows, even if the step cannot share."""
    if batch.prefix_rows is None or not batch.shares_prefixes:
        return [PrefixRow(0, 0, 0, 0)] * len(batch.rows)
    return [PrefixRow(*fields) for fields in batch.prefix_rows.tolist()]


def _write_prefill_work(batch: Batch, rows: list[Row]) -> None:
    items = []
    for row in rows:
        for tile_start in range(0, row.query_len, PREFILL_TILE):
            item = PrefillItem(
                first_token=row.first_token + tile_start,
                slot=row.slot,
                num_tokens=min(PREFILL_TILE, row.query_len - tile_start),
                first_position=row.seq_len - row.query_len + tile_start,
            )
            items.append(item)
    items.sort(key=lambda item: -item.first_position)
    _write_work_list(batch.prefill_work, items)


def _write_work_list(work: Tensor, items: Sequence[tuple[int, ...]]) -> None:
    work[0, 0] = len(items)
    if items:
        work[1 : 1 + len(items), : len(items[0])] = torch.tensor(items)
