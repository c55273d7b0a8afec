"""The sizes that the suites cover, and the names that their results are saved under."""

from collections.abc import Generator
from typing import Any

import pytest

from stepgraph.benchmarks.engine import UnsupportedCase

_OPTIONS = {
    "batch_size": "stepgraph_batch_sizes",
    "context": "stepgraph_contexts",
    "prefix_len": "stepgraph_prefix_lens",
}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name, option in _OPTIONS.items():
        if name in metafunc.fixturenames:
            sizes = metafunc.config.getoption(option)
            metafunc.parametrize(name, sizes, ids=[f"{name}={size}" for size in sizes])


@pytest.fixture(autouse=True)
def _stable_name(request: pytest.FixtureRequest, stepgraph_benchmark: Any, benchmark: Any) -> None:
    """pytest-benchmark compares results of the same name, and passes over the others in silence.

    The default name has the file's path, which changes with the current folder and the install.
    """
    benchmark.fullname = f"{request.module.__name__}::{request.node.name}"
    benchmark.group = request.node.originalname.removeprefix("test_")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    """The default sizes are the same for every engine, so some are too large for this one."""
    try:
        return (yield)
    except UnsupportedCase as error:
        pytest.skip(str(error))
