"""The engine that the tests of one pytest session share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from stepgraph.benchmarks.engine import BenchmarkEngine, with_room_for_loras
from stepgraph.config import EngineConfig, checks
from stepgraph.llm import LLM


class EngineSettings(NamedTuple):
    config: EngineConfig
    lora_paths: list[str]

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], lora_paths: Sequence[str]) -> Self:
        paths = [checks.path("a LoRA path", x) for x in checks.listed("lora_paths", lora_paths)]
        return cls(EngineConfig.from_arguments(with_room_for_loras(arguments, paths)), paths)


class EngineSession:
    """Owns at most one engine, because by default one takes nearly all of a GPU's memory."""

    def __init__(self) -> None:
        self._settings: EngineSettings | None = None
        self._engine: BenchmarkEngine | None = None

    def engine(self, settings: EngineSettings) -> BenchmarkEngine:
        """The last engine if it has these settings, and else a new one that is warmed up."""
        if self._engine is None or settings != self._settings:
            self.close()
            llm = LLM(**vars(settings.config))
            self._engine = BenchmarkEngine(llm, *settings)
            llm.warmup()
            self._settings = settings
        return self._engine

    def close(self) -> None:
        if self._engine is not None:
            self._engine.llm.close()
        self._engine = None
        self._settings = None
