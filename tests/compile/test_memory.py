"""The compiler keeps none of a closed engine's tensors.

Each engine has an empty cache, since a hit would not run the compiler.
"""

import gc

import pytest
import torch

from tests.engines import complete, greedy, prompts_of, small_llm

SETTINGS = {
    "piecewise": {"mode": 3},
    "stock": {"mode": 1},
    "one-graph": {"mode": 2},
    "static-sizes": {"mode": 3, "compile_sizes": [1]},
    "dump": {"mode": 3, "debug_dump_path": "dump"},
}


def live_tensors():
    """Fake tensors, which are a subclass, hold no memory."""
    return [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]


@pytest.mark.parametrize(
    "name",
    ["piecewise", *(pytest.param(x, marks=pytest.mark.slow) for x in list(SETTINGS)[1:])],
)
def test_closing_an_engine_that_compiled_frees_its_tensors(one_layer, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    before = {id(tensor): tensor for tensor in live_tensors()}
    with small_llm(one_layer, compilation_config=SETTINGS[name] | {"cache_dir": "cache"}) as llm:
        complete(llm, prompts_of(9), greedy())
    kept = [x for x in live_tensors() if id(x) not in before and x.numel() and not x.is_meta]
    assert [(x.shape, x.dtype, x.device) for x in kept] == []
