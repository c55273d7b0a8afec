import pytest
import torch

from stepgraph.kernels.linear.lora_reference import Adapters
from tests.kernels.steps import DTYPES, TOLERANCE, integers, kernels, normal, references


def adapters_for(num_tokens, in_features, sizes, dtype):
    """Entries past a rank are NaN. Request slot 3 has no adapter. The last token is padding."""
    ranks = [[20, 3, 0], [0, 0, 0], [16, 17, 1]]
    down = normal(3, len(sizes), 20, in_features, seed=1, dtype=dtype) * in_features**-0.5
    up = normal(3, sum(sizes), 20, seed=2, dtype=dtype) * 0.2
    for slot, slot_ranks in enumerate(ranks):
        for part, lora_b in enumerate(up[slot].split(sizes)):
            rank = slot_ranks[part]
            down[slot, part, rank:] = lora_b[:, rank:] = torch.nan
    token_slots = [
        (token if num_tokens < 99 else token // 90) % 5 for token in range(num_tokens - 1)
    ]
    ranks = integers([slot_ranks[: len(sizes)] for slot_ranks in ranks])
    adapter_slots = integers([2, 0, 1, -1, 0])
    return Adapters(down, up, ranks, integers([*token_slots, -1]), adapter_slots, sizes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("num_tokens", "in_features", "sizes", "in_place"),
    [(19, 300, [130, 20, 8], False), (6, 2100, [131], True), (260, 24, [16], False)],
)
def test_lora_matches_the_reference(num_tokens, in_features, sizes, in_place, dtype):
    adapters, results = adapters_for(num_tokens, in_features, sizes, dtype), []
    for platform in (kernels(), references()):
        y = normal(num_tokens, sum(sizes) + 5, seed=3, dtype=dtype)[:, : sum(sizes)]
        results.append(y if in_place else torch.full_like(y, torch.nan))
        platform.adapt(normal(num_tokens, in_features, dtype=dtype), y, adapters, results[-1])
    torch.testing.assert_close(*results, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


def test_lora_on_an_embedding_matches_the_reference():
    adapters, ids = adapters_for(7, 50, [40], torch.float32), integers([0, 49, 3, 3, 7, 8, 0])
    results = [torch.empty_like(normal(7, 40)) for _ in range(2)]
    for platform, output in zip((kernels(), references()), results, strict=True):
        platform.adapt(ids, normal(7, 40), adapters, output)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
