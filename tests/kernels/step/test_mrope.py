import pytest
import torch

from tests.engines import DEVICE
from tests.kernels.steps import integers, kernels, normal, prepared_step, references


@pytest.mark.parametrize("rotary_dim", [12, 64])
def test_mrope_matches_the_reference(rotary_dim):
    """Chunks begin before, in and after images. What follows a slot's images is stale."""
    batch = prepared_step(references(), [(200, 1, 0), (3, 1, 0), (68, 14, 0), (0, 20, 40)]).batch
    grids = [2, 2, 2, 3, 8, 5, 1, 1, 9, 6, 3, 2, 66, 60, 2, 4, 78, 68, 4, 1]
    images = integers([[1, 0, 0, 1, 1] + [7] * 20] * len(batch.block_table))
    images[batch.rows[[0, 2, 3], 0].long(), :21] = integers([5, *grids])
    images[batch.rows[1, 0], 0] = 0
    table, axes = normal(300, rotary_dim), integers([i % 3 for i in range(rotary_dim // 2)])
    results = []
    for platform in (kernels(), references()):
        results.append(torch.zeros(len(batch.positions) + 3, rotary_dim, device=DEVICE))
        platform.prepare_mrope(batch, images, table, axes, results[-1])
    assert torch.equal(*results)
    assert torch.equal(results[0][1], table[3])  # text alone has plain RoPE
    assert torch.equal(results[0][0], table[68 + 4 + 200 - 82])
