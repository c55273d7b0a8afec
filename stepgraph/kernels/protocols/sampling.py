"""The sampler's operations: logits processors, top-k and top-p, sampling and logprobs.

`scores` are the logits, [rows, vocab], which a logits processor changes in place. `draws` gives the
slot and the position of each row.
"""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.batch import History, SampleRows
from stepgraph.kernels.sampling.logit_ops_reference import BanTables
from stepgraph.kernels.sampling.logprobs_reference import LogprobQuery
from stepgraph.kernels.sampling.penalties_reference import PenaltyTables
from stepgraph.kernels.sampling.timestamps_reference import TimestampIds


class MaskTokens(Protocol):
    """Apply token bitmasks, as for structured outputs. `mask_of` is each slot's mask index."""

    def __call__(
        self, scores: Tensor, draws: SampleRows, masks: Tensor, mask_of: Tensor, /
    ) -> None: ...


class AddBias(Protocol):
    """Logit bias: add each slot's first `count` `biases` at its token `ids`."""

    def __call__(
        self, scores: Tensor, draws: SampleRows, count: Tensor, ids: Tensor, biases: Tensor, /
    ) -> None: ...


class Penalize(Protocol):
    """Apply the repetition, frequency and presence penalties."""

    def __call__(
        self, scores: Tensor, draws: SampleRows, history: History, tables: PenaltyTables, /
    ) -> None: ...


class CountTokens(Protocol):
    """Add the tokens that were sampled and accepted to the penalties' counts."""

    def __call__(self, draws: SampleRows, history: History, tables: PenaltyTables, /) -> None: ...


class BanTokens(Protocol):
    """Ban the tokens that `bad_words` and `min_tokens` forbid."""

    def __call__(
        self, scores: Tensor, draws: SampleRows, history: History, tables: BanTables, /
    ) -> None: ...


class EndThinking(Protocol):
    """Thinking budget: force the end marker `closing` once `budget` tokens follow `opening`."""

    def __call__(
        self,
        scores: Tensor,
        draws: SampleRows,
        tokens: Tensor,
        budget: Tensor,
        opening: Tensor,
        closing: Tensor,
        /,
    ) -> None: ...


class MaskTimestamps(Protocol):
    """Apply Whisper's timestamp rules to each slot's `tokens` from its position in `starts` on."""

    def __call__(
        self,
        scores: Tensor,
        draws: SampleRows,
        tokens: Tensor,
        starts: Tensor,
        ids: TimestampIds,
        /,
    ) -> None: ...


class FindCutoffs(Protocol):
    """Write each row's `cutoff` logit for the min-p, top-k and top-p in `truncation`."""

    def __call__(
        self,
        scores: Tensor,
        draws: SampleRows,
        temperature: Tensor,
        truncation: Tensor,
        cutoff: Tensor,
        /,
    ) -> None: ...


class Draw(Protocol):
    """Sample a token for each row into `sampled`, by Gumbel-max over the logits from `cutoff` up.

    `names` is the token id of each column, for logits that cover only some tokens.
    """

    def __call__(
        self,
        logits: Tensor,
        draws: SampleRows,
        temperature: Tensor,
        seed: Tensor,
        cutoff: Tensor | None,
        sampled: Tensor,
        names: Tensor | None = None,
        /,
    ) -> None: ...


class RankTokens(Protocol):
    """Logprobs: write the (token id, logprob, rank) `entries` that `query` asks for."""

    def __call__(
        self,
        logits: Tensor,
        draws: SampleRows,
        tokens: Tensor,
        query: LogprobQuery,
        entries: Tensor,
        /,
    ) -> None: ...
