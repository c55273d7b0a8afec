"""Running a batch job's rows on an engine."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from stepgraph.cli.inputs.row import Row
from stepgraph.cli.progress import ProgressBar
from stepgraph.cli.result_file import ResultFile
from stepgraph.cli.result_record import describe
from stepgraph.cli.row_requests import JobOptions, Request, RowRequest, RowRequests
from stepgraph.compile.garbage_collection import gc_threshold_raised
from stepgraph.config import EngineConfig, ReasoningConfig
from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stepgraph.llm import LLM

_BATCH_ROWS = 64


class Job:
    """Feeds rows to the engine, and writes their results. Owns the rows that have none yet."""

    def __init__(
        self,
        llm: "LLM",
        config: EngineConfig,
        options: JobOptions,
        results: ResultFile,
        progress: ProgressBar,
    ) -> None:
        self._llm = llm
        self._requests = RowRequests(options, llm.executor.info.default_sampling, llm, config)
        self._results = results
        self._progress = progress
        self._thinking_end = (config.reasoning_config or ReasoningConfig()).reasoning_end_str
        self._running: dict[int, tuple[RowRequest, SamplingParams]] = {}
        """By order of submission: each row, and its params."""

    def run(self, rows: Iterable[Row]) -> None:
        with gc_threshold_raised():
            for position, output in self._llm.generate_unordered(self._read(rows)):
                read, params = self._running.pop(position)
                if isinstance(output, ValueError):
                    fields = {"error": read.describe_refusal(output)}
                else:
                    fields = describe(output, params, self._thinking_end, read.chat)
                self._report(read.row, read.label | fields)

    def _read(self, rows: Iterable[Row]) -> Iterator[Request]:
        positions = itertools.count()
        for read in self._in_batches(iter(rows)):
            row, label, request, _ = read
            if row.index == 0 and "extra" in label:  # one such as `system` may be meant as a field
                self._progress.print(f"stepgraph: copied to extra: {', '.join(label['extra'])}")
            if isinstance(request, ValueError):
                self._report(row, label | {"error": str(request)})
            else:
                self._running[next(positions)] = read, request[1]
                yield request

    def _in_batches(self, rows: Iterator[Row]) -> Iterator[RowRequest]:
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            yield from self._requests.read(batch)

    def _report(self, row: Row, fields: dict[str, Any]) -> None:
        if "error" in fields:
            self._progress.print(f"{row.location}: {fields['error']}")
        self._results.write(row, fields)
        self._progress.advance()
