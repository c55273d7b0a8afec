import pytest
import torch

from stepgraph.kernels.linear.lora_reference import Adapters
from tests.kernels.steps import DTYPES, TOLERANCE, integers, kernels, normal, references


def adapters_for(tokens, inputs, sizes, dtype):
    """What lies past a rank is NaN. Slot 3 has no adapter, and the last token is padding."""
    ranks = [[20, 3, 0], [0, 0, 0], [16, 17, 1]]
    down = normal(3, len(sizes), 20, inputs, seed=1, dtype=dtype) * inputs**-0.5
    up = normal(3, sum(sizes), 20, seed=2, dtype=dtype) * 0.2
    for slot, row in enumerate(ranks):
        for part, lines in enumerate(up[slot].split(sizes)):
            down[slot, part, row[part] :] = lines[:, row[part] :] = torch.nan
    owners = [(token if tokens < 99 else token // 90) % 5 for token in range(tokens - 1)]
    ranks = integers([row[: len(sizes)] for row in ranks])
    return Adapters(down, up, ranks, integers([*owners, -1]), integers([2, 0, 1, -1, 0]), sizes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "inputs", "sizes", "in_place"),
    [(19, 300, [130, 20, 8], False), (6, 2100, [131], True), (260, 24, [16], False)],
)
def test_adapters_match_the_twin(tokens, inputs, sizes, in_place, dtype):
    adapters, results = adapters_for(tokens, inputs, sizes, dtype), []
    for platform in (kernels(), references()):
        y = normal(tokens, sum(sizes) + 5, seed=3, dtype=dtype)[:, : sum(sizes)]
        results.append(y if in_place else torch.full_like(y, torch.nan))
        platform.adapt(normal(tokens, inputs, dtype=dtype), y, adapters, results[-1])
    torch.testing.assert_close(*results, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


def test_an_embeddings_adapter_looks_its_ids_up():
    adapters, ids = adapters_for(7, 50, [40], torch.float32), integers([0, 49, 3, 3, 7, 8, 0])
    results = [torch.empty_like(normal(7, 40)) for _ in range(2)]
    for platform, output in zip((kernels(), references()), results, strict=True):
        platform.adapt(ids, normal(7, 40), adapters, output)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)
