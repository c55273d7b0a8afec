"""The suite runs on either device: a GPU runs kernels and graphs, a CPU the references."""

import functools
import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.checkpoints import save_checkpoint
from tests.engines import small_llm

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # probing takes each process 20 s

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def shared_compile_cache(tmp_path_factory):
    """One for all of xdist's workers, and never the user's own."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPGRAPH_CACHE_DIR", str(root / "compile-cache"))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Closing an engine collects garbage, which need not search every imported module again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a named variant in `tests.checkpoints`, written on first use."""
    return functools.cache(lambda name: save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("qwen3")


@pytest.fixture(scope="session")
def shared_llm(tiny):
    with small_llm(tiny, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    return shared_llm
