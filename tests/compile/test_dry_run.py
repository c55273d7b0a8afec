"""Start-up runs each step without its Triton kernels, so no family may trust their results."""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from stepgraph.graphs.keys import StepKey
from tests.checkpoints import VARIANTS
from tests.engines import DEVICE, engine_of, small_llm


@pytest.fixture
def without_kernels(monkeypatch):
    """In deterministic mode, torch fills a new tensor with NaN or the largest integer."""
    launches = []
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda *_: lambda *_, **__: launches.append(1)
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield launches
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU a wrong index would end the process")
@pytest.mark.parametrize("name", VARIANTS)
def test_no_family_indexes_with_a_kernels_result(checkpoint, without_kernels, name):
    with small_llm(checkpoint(name), platform="triton") as llm:
        engine_of(llm).core.runner.dummy_run(StepKey(16, 8, False, 1, False))
    assert without_kernels
