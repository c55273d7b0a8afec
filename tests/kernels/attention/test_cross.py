import pytest
import torch

from stepgraph.kernels.attention.cross_reference import store_encoder_kv
from tests.engines import DEVICE
from tests.kernels.steps import (
    DTYPES,
    STEPS,
    TOLERANCE,
    integers,
    kernels,
    normal,
    prepared_step,
    references,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("kind", "head_dim"), [("decode", 64), ("mixed", 20)])
@pytest.mark.parametrize("is_varlen", [False, True])
def test_cross_attention_matches_plain_attention(is_varlen, kind, head_dim, dtype):
    batch, length = prepared_step(references(), STEPS[kind]).batch, 150
    slots, is_token = len(batch.block_table), batch.owners >= 0
    table = torch.randperm(slots * 10, generator=torch.Generator().manual_seed(0)).view(slots, 10)
    cache = torch.full((slots * 10, 2, 3, 16, head_dim), torch.nan, dtype=dtype, device=DEVICE)
    entries, table = normal(slots, length, 2, 3, head_dim, dtype=dtype), integers(table.tolist())
    lengths = integers([1 + 37 * slot % length if is_varlen else length for slot in range(slots)])
    is_key = torch.arange(length, device=DEVICE) < lengths[:, None]
    key_slots, positions = is_key.nonzero().unbind(1)
    store_encoder_kv(entries[is_key], cache, table[key_slots, positions // 16], positions % 16)
    query = normal(len(is_token), 3, head_dim, seed=1, dtype=dtype)
    key, value = entries[batch.owners[is_token]].float().unbind(2)
    scores = torch.einsum("thd,tshd->ths", query[is_token].float(), key) * 0.2
    probs = scores.where(is_key[batch.owners[is_token], None], -torch.inf).softmax(-1)
    expected = torch.einsum("ths,tshd->thd", probs, value)
    for platform in (kernels(), references()):
        attend = platform.attend_to_source_varlen if is_varlen else platform.attend_to_source
        output = attend(query, cache, batch.rows, table, lengths if is_varlen else length, 0.2)
        torch.testing.assert_close(
            output[is_token].float(), expected, rtol=0, atol=TOLERANCE[dtype]
        )
