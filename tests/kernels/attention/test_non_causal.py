import pytest
import torch

from stepgraph.kernels.attention.non_causal_reference import store_encoder_kv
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


def within(platform, lengths, size, dtype):
    """The second row and the padding hold NaN, which must stay there."""
    owners = integers([9 - row for row, n in enumerate(lengths) for _ in range(n)] + [-1] * 70)
    positions = integers([x for n in lengths for x in range(n)] + [0] * 70)
    merged, sound = normal(len(owners), 6, size, dtype=dtype), (owners >= 0) & (owners != 8)
    merged[~sound] = torch.nan
    return platform.attend_within(*merged.split(2, 1), positions, owners, size**-0.5)[sound]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("lengths", "size"), [((1, 3, 1, 59, 64, 130, 2), 20), ((515, 9), 64)])
def test_attention_within_rows_matches_the_twin(lengths, size, dtype):
    ours, twin = (within(x, lengths, size, dtype) for x in (kernels(), references()))
    torch.testing.assert_close(ours, twin, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("kind", "size"), [("decode", 64), ("mixed", 20)])
def test_attention_to_a_source_matches_plain_attention(kind, size, dtype):
    batch, length = prepared_step(references(), STEPS[kind]).batch, 150
    slots, real = len(batch.block_table), batch.owners >= 0
    table = torch.randperm(slots * 10, generator=torch.Generator().manual_seed(0)).view(slots, 10)
    cache = torch.full((slots * 10, 2, 3, 16, size), torch.nan, dtype=dtype, device=DEVICE)
    entries, table = normal(slots, length, 2, 3, size, dtype=dtype), integers(table.tolist())
    store_encoder_kv(entries, cache, table)
    query = normal(len(real), 3, size, seed=1, dtype=dtype)
    key, value = entries[batch.owners[real]].float().unbind(2)
    shares = (torch.einsum("thd,tshd->ths", query[real].float(), key) * 0.2).softmax(-1)
    expected = torch.einsum("ths,tshd->thd", shares, value)
    for platform in (kernels(), references()):
        output = platform.attend_to_source(query, cache, batch.rows, table, length, 0.2)
        torch.testing.assert_close(output[real].float(), expected, rtol=0, atol=TOLERANCE[dtype])
