import pytest
import torch
from torch import Tensor

from stepgraph import eager


@eager
def scaled(x: Tensor, factor: float = 2.0) -> Tensor:
    return x * factor


def test_keywords_and_defaults_reach_the_function():
    x = torch.ones(1)
    assert [scaled(x), scaled(x, 3.0), scaled(factor=4.0, x=x)] == [2, 3, 4]


def test_a_wrong_call_is_refused():
    x = torch.ones(1)
    with pytest.raises(TypeError, match=r"scaled\(\) got an unknown .* facter"):
        scaled(x, facter=3.0)
    with pytest.raises(TypeError, match="repeated keyword factor"):
        scaled(x, 3.0, factor=4.0)
    with pytest.raises(TypeError, match="missing the argument x"):
        scaled(factor=3.0)


def test_the_fake_gets_an_argument_that_has_its_default():
    @eager(fake=lambda x, size: x.new_empty(size))
    def ones(x: Tensor, size: int = 3) -> Tensor:
        return x.new_ones(size)

    assert ones(torch.empty(1, device="meta")).shape == (3,)


def test_annotations_may_be_strings():
    @eager(mutates=["x"])
    def add(x: "Tensor", y: "Tensor | None" = None) -> "None":
        x += 1 if y is None else y

    x = torch.zeros(1)
    add(x)
    add(x, y=torch.tensor([2.0]))
    assert x.item() == 3
