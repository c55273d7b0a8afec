import pytest

from stepgraph import torch_private
from tests.checkpoints import VARIANTS, save_checkpoint


@pytest.fixture(scope="module")
def traced_pieces():
    return []


@pytest.fixture
def without_inductor(traced_pieces, monkeypatch, tmp_path):
    """Pieces run as the graphs that were traced, constants and all, and have a cache of their own.

    That takes a tenth of a compile's time, and a stale entry is just as wrong.
    """

    def compile_piece(piece, examples, options, static):
        traced_pieces.append(piece)
        return piece, str(len(traced_pieces) - 1).encode()

    monkeypatch.setattr(torch_private, "compile_piece", compile_piece)
    monkeypatch.setattr(torch_private, "load_piece", lambda data, _: traced_pieces[int(data)])
    monkeypatch.setenv("STEPGRAPH_CACHE_DIR", str(tmp_path / "uncompiled-cache"))


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    family, fields = VARIANTS["qwen3"]
    variant = family, fields | {"num_hidden_layers": 1}
    return save_checkpoint(variant, tmp_path_factory.mktemp("one-layer"))
