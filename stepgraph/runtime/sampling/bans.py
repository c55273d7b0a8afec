"""`min_tokens` and `bad_words`. A ban commutes with the penalties, so one stage does both."""

import functools
import itertools

from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling.logit_ops_reference import BanTables
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import Stage
from stepgraph.runtime.text.tokenizer import Tokenizer

_ROW_WORDS = 32768
_MOST_TOKENS = 15000
"""Of a request's bad words, in all their forms. With the stop ids they always fit a row."""


class Bans(Stage):
    """Owns each slot's rules: runs of tokens whose last is banned after the others."""

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
    ) -> None:
        self._platform, self._tables, self._eos_ids = platform, tables, eos_ids
        self._header, self._rules = memory.table(3), memory.table(_ROW_WORDS)
        self._forms = functools.lru_cache(16)(functools.partial(_token_forms, tokenizer))

    def wanted_by(self, request: Request) -> bool:
        return bool(request.params.min_tokens or request.params.bad_words)

    def check(self, request: Request) -> None:
        if words := request.params.bad_words:
            request.feature_state[self] = self._forms(tuple(words))

    def admit(self, sequence: Sequence) -> None:
        slot, params = sequence.slot, sequence.request.params
        if not self.wanted_by(sequence.request):
            self._header.set(slot, 0)
            return
        endings = set(self._eos_ids) if params.min_tokens else set()
        # Inside a grammar's value a stop id is ordinary text, which the value may need.
        if params.min_tokens and not params.structured_outputs:
            endings.update(params.stop_token_ids or ())
        rules = [*([token] for token in endings), *sequence.request.feature_state.get(self, ())]
        starts = itertools.accumulate(map(len, rules), initial=len(rules) + 1)
        lapse_at = min(sequence.prompt_length + params.min_tokens, sequence.max_length)
        self._header.set_row(slot, [len(rules), len(endings), lapse_at])
        self._rules.set_row(slot, [*starts, *itertools.chain.from_iterable(rules)])

    def waive_min_tokens(self, slot: int) -> None:
        """It takes effect at once, even in a step whose packet has been sent."""
        self._header.data[slot, 2].zero_()

    def apply(self, scores: Tensor, draws: Draws) -> None:
        bans = BanTables(self._header.data, self._rules.data)
        self._platform.ban_tokens(scores, draws, self._tables.history, bans)


def _token_forms(tokenizer: Tokenizer | None, words: tuple[str, ...]) -> list[tuple[int, ...]]:
    """The tokens of each word, bare and after a space."""
    assert tokenizer, "intake refuses bad words without one"
    too_many = ValueError(f"bad_words come to more than {_MOST_TOKENS} tokens")
    if len(words) > _MOST_TOKENS or sum(map(len, words)) > 64 * _MOST_TOKENS:
        raise too_many
    bare = [word.lstrip() or word for word in words]
    forms = tokenizer.encode(bare, add_special_tokens=False)
    for word, form in zip(words, forms, strict=True):
        if not form:
            raise ValueError(f"{word!r} in bad_words has no tokens")
    forms += tokenizer.encode([f" {word}" for word in bare], add_special_tokens=False)

    # SentencePiece puts a space before any text, so the bare form shows only after other text.
    lines = ["\n", *(f"\n{word}" for word in bare)]
    newline, *after_newline = tokenizer.encode(lines, add_special_tokens=False)
    forms += [ids[len(newline) :] for ids in after_newline if ids[: len(newline)] == newline]

    distinct = list(dict.fromkeys(tuple(form) for form in forms if form))
    if sum(map(len, distinct)) > _MOST_TOKENS:
        raise too_many
    return distinct
