"""The latency suites run on the GPU if there is one, and else on the CPU."""

from collections.abc import Iterator

import pytest
import torch

from bench.checkpoints import SHAPES, shape_names
from bench.workloads import MAX_MODEL_LEN
from stepgraph import LLM


def pytest_addoption(parser: pytest.Parser) -> None:
    usual = "qwen3-0.6b" if torch.cuda.is_available() else "opt-125m"
    parser.addoption("--shape", choices=shape_names(), default=usual)


@pytest.fixture(scope="session")
def shape(request: pytest.FixtureRequest) -> str:
    return request.config.getoption("--shape")


@pytest.fixture(scope="session")
def llm(shape: str) -> Iterator[LLM]:
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": MAX_MODEL_LEN}
    with LLM(SHAPES / shape, **options) as engine:
        yield engine
