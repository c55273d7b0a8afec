"""What a batch job tells its user on standard error: how far it is, and how it ended."""

import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

_Item = TypeVar("_Item")


def say(message: str) -> None:
    print(f"stepgraph: {message}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_progress(items: Iterable[_Item], title: str, total: int | None = None) -> Iterable[_Item]:
    """A bar for a phase that is usually brief: it shows only after a second."""
    from tqdm import tqdm

    return tqdm(items, desc=title, total=total, delay=1, leave=False)


@dataclass
class Totals:
    """Of all the results in a job's output, those from before a resume too."""

    rows: int = 0
    failures: int = 0
    cut_short: int = 0
    output_tokens: int = 0
    prompt_tokens: int | None = 0
    """None if some results do not say."""
    is_whole: bool = False
    """Whether the results from before a resume have all been counted."""

    def add(self, record: Mapping[str, Any]) -> None:
        self.rows += 1
        if "error" in record:
            self.failures += 1
            return
        if self.prompt_tokens is not None and "prompt_tokens" in record:
            self.prompt_tokens += record["prompt_tokens"]
        else:
            self.prompt_tokens = None
        for output in record.get("outputs", ()):
            self.output_tokens += len(output["token_ids"])
            # A row that only scores its prompt has no answer to cut.
            self.cut_short += output["finish_reason"] == "length" and bool(output["token_ids"])

    def remove_failure(self) -> None:
        self.rows -= 1
        self.failures -= 1

    def summary(self) -> str:
        parts = [counted(self.rows, "row")]
        if self.prompt_tokens is not None:
            parts.append(counted(self.prompt_tokens, "prompt token"))
        parts.append(counted(self.output_tokens, "output token"))
        parts.append(f"{self.failures:,} failed")
        parts.append(f"{counted(self.cut_short, 'answer')} cut short")
        return ", ".join(parts) + (" by max_tokens or the context" if self.cut_short else "")


class ProgressBar:
    """Owns the bar of a job's rows. Its speeds count only this run."""

    def __init__(self, totals: Totals, num_rows: int | None, num_done: int) -> None:
        from tqdm import tqdm

        self._totals = totals
        self._first_tokens = totals.output_tokens
        self._start_time = time.perf_counter()
        self._bar = tqdm(
            desc="Generating",
            unit=" rows",
            total=num_rows,
            initial=num_done,
            smoothing=0,  # rows finish in bursts
            mininterval=0.1 if sys.stderr.isatty() else 10,  # a log keeps every update
        )

    def advance(self) -> None:
        num_tokens = self._totals.output_tokens - self._first_tokens
        speed = num_tokens / (time.perf_counter() - self._start_time)
        self._bar.set_postfix_str(f"{speed:,.0f} output tokens/s", refresh=False)
        self._bar.update()

    def print(self, line: str) -> None:
        self._bar.write(line, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
