"""Under torchrun, the first rank of a replica decides which requests have arrived.

Every rank runs its own scheduler, and they decide alike only if each request joins, and is
aborted, at the same step on all. Threads and the garbage collector do not keep such time.
"""

import itertools
import time
import zlib

from stepgraph.runtime.distributed.topology import Group
from stepgraph.runtime.engine.core import EngineCore
from stepgraph.runtime.engine.input_queue import InputQueue

_POLL_SECONDS = 0.001


class ReplicatedInputQueue(InputQueue):
    """Owns one rank's copy of the requests. The first rank's timing counts, and its aborts."""

    def __init__(self, ranks: Group, timeout_seconds: float) -> None:
        super().__init__()
        self._ranks = ranks
        self._timeout_seconds = timeout_seconds

    def apply_now(self, core: EngineCore) -> None:
        """Everything needs agreement, and so waits for the next step."""

    def apply_before_step(self, core: EngineCore) -> None:
        is_first_rank = self._ranks.index == 0
        # Aborts are counted first, so that each aborted request is among those added.
        aborted_ids = [int(self._aborted.popleft().id) for _ in range(len(self._aborted))]
        num_added = len(self._added)
        checksum = self._checksum(num_added) if is_first_rank else 0
        num_added, checksum, num_aborted = self._ranks.broadcast(
            [num_added, checksum, len(aborted_ids)]
        )

        if not is_first_rank:
            self._wait_for_same_requests(num_added, checksum)
        for _ in range(num_added):
            core.add_request(self._added[0])
            self._added.popleft()

        if num_aborted:
            aborted_ids = self._ranks.broadcast(aborted_ids if is_first_rank else [0] * num_aborted)
            unfinished = core.output_processor.unfinished_requests
            for request_id in aborted_ids:
                if request := unfinished.get(str(request_id)):
                    core.abort(request)

    def _wait_for_same_requests(self, count: int, checksum: int) -> None:
        """Another thread of this rank may still be tokenizing them."""
        deadline = time.monotonic() + self._timeout_seconds
        while len(self._added) < count and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if len(self._added) < count or self._checksum(count) != checksum:
            raise RuntimeError(
                f"rank {self._ranks.ranks[self._ranks.index]} was given other prompts than rank "
                f"{self._ranks.ranks[0]}; all ranks of a replica must make the same calls in the "
                "same order"
            )

    def _checksum(self, count: int) -> int:
        """Of the first `count` requests' ids and prompts."""
        checksum = 0
        # A copy, because another thread may append meanwhile.
        for request in itertools.islice(self._added.copy(), count):
            checksum = zlib.crc32(request.id.encode(), checksum)
            checksum = zlib.crc32(request.prompt_token_ids.data, checksum)
        return checksum
