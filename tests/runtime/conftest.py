import pytest

from tests.checkpoints import save_checkpoint
from tests.runtime.lora.adapters import KINDS, save_adapter
from tests.runtime.speculation.conftest import setup  # noqa: F401


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """A `LoRARequest` for each of `KINDS`."""
    return {
        name: save_adapter(tiny, tmp_path_factory.mktemp(name), seed, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }


@pytest.fixture(scope="session")
def retrained(tmp_path_factory):
    """`tiny`, with other weights."""
    return save_checkpoint("qwen3", tmp_path_factory.mktemp("retrained"), seed=1)
