"""The pytest plugin: fixtures for latency tests. docs/benchmarks.md describes them.

pytest loads it in every run. So it stands outside the package, and imports stepgraph only once a
test uses one of its fixtures.
"""

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stepgraph.benchmarks.fixture import LatencyBenchmark
    from stepgraph.benchmarks.session import EngineSession, EngineSettings
    from stepgraph.llm import LLM

_RESULTS = pytest.StashKey[dict[str, dict[str, Any]]]()
"""By test: the `extra_info` of its benchmark."""


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("stepgraph", "stepgraph's latency tests")
    group.addoption("--stepgraph-model", metavar="MODEL", help="a Hugging Face name or a folder")
    group.addoption(
        "--stepgraph-engine",
        type=_json_object,
        action="append",
        default=[],
        metavar="JSON",
        help="arguments of LLM; may be repeated",
    )
    group.addoption(
        "--stepgraph-lora",
        action="append",
        default=[],
        metavar="PATH",
        help="a LoRA adapter; if repeated, requests take them in turn",
    )
    for name, default in (
        ("batch-sizes", "1,32,256"),
        ("contexts", "128,1024"),
        ("prefix-lens", "1024"),
    ):
        group.addoption(
            f"--stepgraph-{name}",
            type=_sizes,
            default=default,
            metavar="N,N",
            help=f"those that stepgraph's own suites cover (default: {default})",
        )


def pytest_configure(config: "pytest.Config") -> None:
    config.addinivalue_line(
        "markers", "stepgraph(model, lora_paths, **arguments): the LLM that a latency test times"
    )


@pytest.fixture
def stepgraph_benchmark(
    request: "pytest.FixtureRequest",
    _stepgraph_needs_pytest_benchmark: None,
    benchmark: Any,
    _stepgraph_settings: "EngineSettings",
    _stepgraph_session: "EngineSession",
) -> "LatencyBenchmark":
    """Times decode steps, first tokens, the sampler, start-up, or a call of your own."""
    from stepgraph.benchmarks.fixture import LatencyBenchmark

    rounds = request.config.getoption("benchmark_min_rounds")
    if marker := request.node.get_closest_marker("benchmark"):
        rounds = marker.kwargs.get("min_rounds", rounds)
    request.config.stash.setdefault(_RESULTS, {})[request.node.nodeid] = benchmark.extra_info
    return LatencyBenchmark(benchmark, _stepgraph_session, _stepgraph_settings, rounds)


@pytest.fixture
def stepgraph_llm(
    _stepgraph_settings: "EngineSettings", _stepgraph_session: "EngineSession"
) -> "LLM":
    """The `LLM` that `stepgraph_benchmark` times. Tests in a row with its arguments share it."""
    return _stepgraph_session.engine(_stepgraph_settings).llm


@pytest.fixture(scope="session")  # so that it runs before the session imports torch
def _stepgraph_needs_pytest_benchmark(request: "pytest.FixtureRequest") -> None:
    if request.config.getoption("benchmark_min_rounds", None) is None:
        message = "stepgraph_benchmark needs pytest-benchmark: pip install 'stepgraph[bench]'"
        pytest.fail(message, pytrace=False)


@pytest.fixture
def _stepgraph_settings(request: "pytest.FixtureRequest") -> "EngineSettings":
    """The command line overrides the markers, and a test's marker overrides its module's."""
    from stepgraph.benchmarks.session import EngineSettings

    arguments: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("stepgraph"))):
        if marker.args:
            pytest.fail("the stepgraph marker takes keywords, such as model=...", pytrace=False)
        arguments |= marker.kwargs
    marked_lora_paths = arguments.pop("lora_paths", [])

    options = request.config.option
    for overrides in options.stepgraph_engine:
        arguments |= overrides
    if options.stepgraph_model is not None:
        arguments["model"] = options.stepgraph_model
    if "model" not in arguments:
        message = "no model: pass --stepgraph-model, or use @pytest.mark.stepgraph(model=...)"
        pytest.fail(message, pytrace=False)
    return EngineSettings.from_arguments(arguments, options.stepgraph_lora or marked_lora_paths)


@pytest.fixture(scope="session")
def _stepgraph_session() -> Iterator["EngineSession"]:
    from stepgraph.benchmarks.session import EngineSession

    session = EngineSession()
    yield session
    session.close()


@pytest.hookimpl(tryfirst=True)  # pytest-benchmark's own summary raises on a regression
def pytest_terminal_summary(terminalreporter: Any, config: "pytest.Config") -> None:
    results = {name: x for name, x in config.stash.get(_RESULTS, {}).items() if "versions" in x}
    if not results:
        return
    from stepgraph.benchmarks.environment import summarize_environment

    terminalreporter.section("stepgraph")
    last_heading = None
    for nodeid, info in results.items():
        heading = summarize_environment(info)
        if heading != last_heading:
            terminalreporter.line(heading)
            last_heading = heading
        if "floor_share" in info:
            floor = f"{info['floor_share']:6.1%} of the memory floor's speed"
            terminalreporter.line(f"{floor}  {nodeid.rpartition('::')[2]}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("not a JSON object")
    return value


def _sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive integers, as 1,32 is")
    return list(dict.fromkeys(map(int, words)))
