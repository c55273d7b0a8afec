"""Whisper's timestamp rules, for the requests whose prompts ask for timestamps."""

from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.models.families.whisper.init_tokens import InitTokens
from stepgraph.models.families.whisper.timestamp_rules import TimestampRules
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import PLAIN, SamplerStage
from stepgraph.runtime.sampling.suppression import (
    forced_tokens,
    picks_own_tokens,
    requests_timestamps,
)

_NO_RULES = -1


class Timestamps(SamplerStage):
    """Owns the position at which each slot's transcript starts."""

    level = PLAIN

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        rules: TimestampRules,
        init_tokens: InitTokens | None,
    ) -> None:
        self._platform = platform
        self._tables = tables
        self._rules = rules
        self._init_tokens = init_tokens
        self._starts = memory.table()  # [slots]

    def wanted_by(self, request: Request) -> bool:
        return self._start(request) != _NO_RULES

    def check(self, request: Request) -> None:
        asks = requests_timestamps(request, None)
        if asks and not self.wanted_by(request):
            raise ValueError(
                "return_timestamps cannot go with <|notimestamps|> in the prompt, "
                "structured_outputs or allowed_token_ids"
            )

    def admit(self, sequence: Sequence) -> None:
        self._starts.set(sequence.slot, self._start(sequence.request))

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        tokens = self._tables.history.tokens
        self._platform.mask_timestamps(logits, draws, tokens, self._starts.data, self._rules.ids)

    def _start(self, request: Request) -> int:
        prompt = request.prompt_token_ids.tolist()
        if picks_own_tokens(request) or self._rules.start_token not in prompt:
            return _NO_RULES
        start = self._rules.transcript_start(
            prompt,
            forced_tokens(request, self._init_tokens),
            requests_timestamps(request, self._init_tokens),
        )
        return _NO_RULES if start is None else start
