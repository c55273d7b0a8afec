"""Ending the requests for which a user's code or preprocessing has raised, and no others."""

import logging
from typing import Protocol

from stepgraph.runtime.request import Request

logger = logging.getLogger("stepgraph")


class Ranks(Protocol):
    """The ranks of one replica."""

    def all_reduce_max(self, values: list[int]) -> list[int]: ...

    def all_gather_object(self, value: dict[str, str]) -> list[dict[str, str]]: ...


class RequestFailures:
    """Owns the failures of the step that is being scheduled and launched.

    The step still runs. The core ends these requests when it processes the step's outputs, and
    so drops their tokens.
    """

    def __init__(self, ranks: Ranks | None = None) -> None:
        """With `ranks`, a request that fails on one of them ends on all."""
        self._ranks = ranks
        self._runs_user_code = False
        self._causes: dict[str, str] = {}

    def expect_failures(self) -> None:
        """For a feature that may `record` on one rank alone. Ranks then compare after each step."""
        self._runs_user_code = True

    def record(self, requests: list[Request], culprit: str, error: BaseException) -> None:
        cause = f"{culprit} raised {type(error).__name__}: {error}"
        logger.error("%s raised", culprit, exc_info=error)
        for request in requests:
            self._causes.setdefault(request.id, cause)

    def take(self) -> dict[str, str]:
        """The cause by request id, of those recorded since the last call."""
        causes = self._causes
        self._causes = {}
        return causes

    def on_any_rank(self, causes: dict[str, str]) -> dict[str, str]:
        """Every rank calls it once for each step."""
        if self._ranks is None or not self._runs_user_code:
            return causes
        if self._ranks.all_reduce_max([len(causes)]) == [0]:
            return causes
        merged: dict[str, str] = {}
        for of_one_rank in self._ranks.all_gather_object(causes):
            merged = of_one_rank | merged
        return merged
