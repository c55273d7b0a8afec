"""`--check`: finding every row that a job would refuse, without loading weights."""

import contextlib

from stepgraph.cli.inputs.input_file import InputFile
from stepgraph.cli.progress import counted, say, with_progress
from stepgraph.cli.row_requests import JobOptions, RowRequests
from stepgraph.config import EngineConfig


def check_rows(source: InputFile, config: EngineConfig, options: JobOptions) -> int:
    """Prints each bad row on standard output. Returns the exit status."""
    from stepgraph.runtime.assembly.request_checker import RequestChecker

    num_rows = num_bad = num_tokens = 0
    with contextlib.closing(RequestChecker(config)) as checker:
        requests = RowRequests(options, checker.default_sampling, checker, config)
        for row in with_progress(source.rows, "Checking", source.total):
            num_rows += 1
            (read,) = requests.read([row])
            request = read.request
            try:
                if isinstance(request, ValueError):
                    raise request
                num_tokens += checker.check(*request)
            except ValueError as error:
                num_bad += 1
                report = f"{row.location}: {read.describe_refusal(error)}"
                print(report.encode(errors="backslashreplace").decode())
    say(f"{counted(num_rows, 'row')}, {counted(num_tokens, 'prompt token')}, {num_bad:,} bad")
    return 1 if num_bad else 0
