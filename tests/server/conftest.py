import pytest

from tests.runtime.lora.adapters import save_adapter
from tests.server.servers import serving, wait_until


@pytest.fixture(scope="session")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="package")
def shared_server(tiny, adapter):
    """It has a key and an adapter, and no flag that allows anything."""
    lora = ["--enable-lora", "--lora-modules", f"tuned={adapter.lora_path}"]
    with serving(tiny, *lora, "--max-queued-seqs", 200, key="secret") as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(shared_server.is_idle)
