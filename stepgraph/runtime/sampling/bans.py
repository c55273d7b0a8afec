"""`min_tokens` and `bad_words`. Both set logits to -inf, so one stage does both."""

import functools
import itertools

from torch import Tensor

from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.kernels.sampling.logit_ops_reference import BanTables
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.packet import SequenceTables
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import SamplerStage
from stepgraph.runtime.text.tokenizer import Tokenizer

_RULE_TABLE_WIDTH = 32768
_MAX_BAD_WORD_TOKENS = 15000
"""Over all tokenizations of a request's bad words. With the stop ids they fit the rule table."""


class Bans(SamplerStage):
    """Owns each slot's ban rules, laid out as `BanTables` describes.

    A rule is a token sequence whose last token is banned if the output ends with those before it.
    `min_tokens` is a one-token rule for each stop id, and those rules expire at a position.
    """

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        tables: SequenceTables,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
    ) -> None:
        self._platform = platform
        self._tables = tables
        self._eos_ids = eos_ids
        self._header = memory.table(3)  # [slots, 3] rules, expiring rules, expiry position
        self._rules = memory.table(_RULE_TABLE_WIDTH)
        self._tokenize = functools.lru_cache(16)(functools.partial(_tokenize_bad_words, tokenizer))

    def wanted_by(self, request: Request) -> bool:
        return bool(request.params.min_tokens or request.params.bad_words)

    def check(self, request: Request) -> None:
        if words := request.params.bad_words:
            request.feature_state[self] = self._tokenize(tuple(words))

    def admit(self, sequence: Sequence) -> None:
        slot = sequence.slot
        params = sequence.request.params
        if not self.wanted_by(sequence.request):
            self._header.set(slot, 0)
            return
        stop_ids: set[int] = set()
        if params.min_tokens:
            stop_ids.update(self._eos_ids)
            # Under a grammar a stop id is also ordinary text, which the output may need.
            if not params.structured_outputs:
                stop_ids.update(params.stop_token_ids or ())
        rules = [(token,) for token in stop_ids]
        rules += sequence.request.feature_state.get(self, ())
        offsets = itertools.accumulate(map(len, rules), initial=len(rules) + 1)
        expiry_position = min(sequence.prompt_length + params.min_tokens, sequence.max_length)
        self._header.set_row(slot, [len(rules), len(stop_ids), expiry_position])
        self._rules.set_row(slot, [*offsets, *itertools.chain.from_iterable(rules)])

    def waive_min_tokens(self, slot: int) -> None:
        """Zero the expiry position on the device, so that even a step already sent sees it."""
        self._header.data[slot, 2].zero_()

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        bans = BanTables(self._header.data, self._rules.data)
        self._platform.ban_tokens(logits, draws, self._tables.history, bans)


def _tokenize_bad_words(
    tokenizer: Tokenizer | None, words: tuple[str, ...]
) -> list[tuple[int, ...]]:
    """The distinct tokenizations of each word, with and without a leading space."""
    assert tokenizer, "the input processor refuses bad words without a tokenizer"
    too_many = ValueError(f"bad_words come to more than {_MAX_BAD_WORD_TOKENS} tokens")
    if len(words) > _MAX_BAD_WORD_TOKENS or sum(map(len, words)) > 64 * _MAX_BAD_WORD_TOKENS:
        raise too_many
    stripped = [word.lstrip() or word for word in words]
    tokenizations = tokenizer.encode(stripped, add_special_tokens=False)
    for word, token_ids in zip(words, tokenizations, strict=True):
        if not token_ids:
            raise ValueError(f"{word!r} in bad_words has no tokens")
    tokenizations += tokenizer.encode([f" {word}" for word in stripped], add_special_tokens=False)

    # SentencePiece puts a space before any text, so a word has none only after other text.
    texts = ["\n"] + [f"\n{word}" for word in stripped]
    newline, *after_newline = tokenizer.encode(texts, add_special_tokens=False)
    for token_ids in after_newline:
        if token_ids[: len(newline)] == newline:
            tokenizations.append(token_ids[len(newline) :])

    distinct = list(dict.fromkeys(tuple(token_ids) for token_ids in tokenizations if token_ids))
    if sum(map(len, distinct)) > _MAX_BAD_WORD_TOKENS:
        raise too_many
    return distinct
