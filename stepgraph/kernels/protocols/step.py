"""Operations that keep the per-request state on the device, and build a step's inputs from it."""

from typing import Protocol

from torch import Tensor

from stepgraph.kernels.batch import Batch, SampleRows, SlotState
from stepgraph.kernels.step.ngram_lookup_reference import NgramParams
from stepgraph.kernels.step.parallel_drafts_reference import ParallelPlan
from stepgraph.kernels.step.speculation_reference import QueryRange


class ApplyWrites(Protocol):
    """Apply the host's (address, value) `writes` to the per-request state in `memory`."""

    def __call__(self, memory: Tensor, writes: Tensor, /) -> None: ...


class PrepareInputs(Protocol):
    """Expand `schedule` into the input ids `tokens` and the attention metadata `batch`.

    `draws` gets the rows to sample, and `last` the index of each row's last token.
    """

    def __call__(
        self,
        schedule: Tensor,
        state: SlotState,
        tokens: Tensor,
        batch: Batch,
        draws: SampleRows,
        last: Tensor,
        /,
    ) -> None: ...


class PrepareMRope(Protocol):
    """Write to `cos_sin` each token's cosines and sines, at its M-RoPE positions among `images`."""

    def __call__(
        self, batch: Batch, images: Tensor, table: Tensor, axes: Tensor, cos_sin: Tensor, /
    ) -> None: ...


class CommitStep(Protocol):
    """Count the tokens of `rows` as computed, and append the `sampled` tokens to their requests."""

    def __call__(
        self, state: SlotState, rows: Tensor, draws: SampleRows, sampled: Tensor, /
    ) -> None: ...


class PrepareSpans(Protocol):
    """`PrepareInputs` for a verify step or a drafter's forward. `span` selects the queries."""

    def __call__(
        self,
        schedule: Tensor,
        state: SlotState,
        span: QueryRange,
        tokens: Tensor,
        batch: Batch,
        draws: SampleRows,
        /,
    ) -> None: ...


class AcceptDrafts(Protocol):
    """Rejection sampling of the drafts in `tokens`, and `CommitStep` for a verify step."""

    def __call__(
        self,
        state: SlotState,
        rows: Tensor,
        tokens: Tensor,
        draws: SampleRows,
        sampled: Tensor,
        last: Tensor,
        /,
    ) -> None: ...


class PlanParallelDrafts(Protocol):
    """Fill `plan` for the one forward pass that gives all drafts of the step in `schedule`."""

    def __call__(
        self,
        schedule: Tensor,
        computed: Tensor,
        first_unread: Tensor,
        lookahead: int,
        plan: ParallelPlan,
        /,
    ) -> None: ...


class LookUpDrafts(Protocol):
    """N-gram prompt lookup: write each row's drafts, from its own tokens or from `corpus`."""

    def __call__(
        self,
        schedule: Tensor,
        state: SlotState,
        corpus: Tensor | None,
        lookup: NgramParams,
        rows: int,
        /,
    ) -> None: ...
