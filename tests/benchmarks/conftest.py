import pytest

from stepgraph.benchmarks import floor


@pytest.fixture
def small_probe(monkeypatch):
    """The bandwidth's value is no subject of a test, and a true one takes a second."""
    monkeypatch.setattr(floor, "_CPU_PROBE_BYTES", 2**22)
