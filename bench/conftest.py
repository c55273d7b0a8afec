"""The latency suites run on the GPU if there is one, and else on the CPU."""

from collections.abc import Iterator

import pytest
import torch

from bench.checkpoints import shape_names
from bench.dummy import dummy_llm
from stepgraph import LLM


def pytest_addoption(parser: pytest.Parser) -> None:
    usual = "qwen3-0.6b" if torch.cuda.is_available() else "opt-125m"
    parser.addoption("--shape", choices=shape_names(), default=usual)


@pytest.fixture(scope="session")
def shape(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("--shape")


@pytest.fixture(scope="session")
def llm(shape: str) -> Iterator[LLM]:
    with dummy_llm(shape) as engine:
        yield engine
