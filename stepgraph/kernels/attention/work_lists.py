"""The buffers that hold a step's attention plan."""

import torch
from torch import Tensor

from stepgraph.kernels.batch import (
    DECODE_FIELDS,
    PREFILL_FIELDS,
    PREFILL_TILE,
    Batch,
    target_num_splits,
)


class WorkLists:
    """Owns one engine's decode and prefill work lists, at the fixed addresses that graphs need.

    Once a step, `Platform.prepare_inputs` or `prepare_spans` writes the work items on the device,
    and every layer then reads them. `Batch` describes the contents.
    """

    def __init__(self, rows: Tensor, max_tokens: int, num_kv_heads: int) -> None:
        """`rows` is the engine's [max_num_seqs, 4] buffer. Each `Batch.rows` is a prefix of it."""
        max_rows = len(rows)
        self._target_num_splits = target_num_splits(num_kv_heads)
        self._decode = rows.new_zeros((self._decode_size(max_rows), DECODE_FIELDS + num_kv_heads))
        self._prefill = rows.new_zeros((_prefill_size(max_tokens, max_rows), PREFILL_FIELDS))

    def decode_work(self, num_rows: int) -> Tensor:
        """The view that is `Batch.decode_work` in a step of this size."""
        return self._decode[: self._decode_size(num_rows)]

    def prefill_work(self, num_tokens: int, num_rows: int, decode: bool) -> Tensor:
        """The view that is `Batch.prefill_work`. In a decode step it is only the header."""
        size = 1 if decode else _prefill_size(num_tokens, num_rows)
        return self._prefill[:size]

    def clear(self) -> None:
        """Leave no work items."""
        self._decode[0].zero_()
        self._prefill[0].zero_()

    def _decode_size(self, num_rows: int) -> int:
        """A header, the KV splits that a step aims for, and a short last one for each row."""
        return 1 + self._target_num_splits + num_rows


def target_num_splits_of(batch: Batch) -> int:
    """The KV splits that the step aims for: what `WorkLists` has room for beyond one a row."""
    return len(batch.decode_work) - 1 - len(batch.rows)


def last_prefill_items(prefill_work: Tensor, last_token_indices: Tensor) -> Tensor:
    """A work list of the same size, with only the items that hold a row's last token."""
    items = prefill_work[1:]
    first_tokens, _, num_tokens, _ = items.unbind(1)
    is_kept = ((first_tokens + num_tokens - 1)[:, None] == last_token_indices).any(1)
    is_kept &= torch.arange(len(items), device=items.device) < prefill_work[0, 0]
    kept_first = is_kept.int().argsort(descending=True, stable=True)
    header = is_kept.sum(dtype=torch.int32).expand(1, PREFILL_FIELDS)
    return torch.cat([header, items[kept_first]])


def _prefill_size(num_tokens: int, num_rows: int) -> int:
    """A header, a work item for each full tile of queries, and one for each row's partial tile."""
    return 1 + num_tokens // PREFILL_TILE + num_rows
