"""A checkpoint's `suppress_tokens` and `begin_suppress_tokens`, and Whisper's init tokens."""

import numpy as np
import torch
from torch import Tensor

from stepgraph.config import checks
from stepgraph.kernels.batch import SampleRows
from stepgraph.kernels.platforms import Platform
from stepgraph.models.families.whisper.init_tokens import Choices, InitTokens
from stepgraph.models.loading.generation_config import Suppression
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.bitmask import token_bitmask
from stepgraph.runtime.sampling.stage import PLAIN, SamplerStage
from stepgraph.runtime.scheduler.step import Step

_NO_MASK = -1
_SUPPRESS_MASK = 0
_BEGIN_MASK = 1


class SuppressTokens(SamplerStage):
    """Owns a few fixed token bitmasks, and the index of the one that each slot uses.

    The index changes only over a sequence's first output tokens. It depends on their positions and
    not on their values, so the host never waits, and a step costs one masking kernel.
    """

    level = PLAIN

    def __init__(
        self,
        platform: Platform,
        memory: SlotMemory,
        suppression: Suppression,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        self._platform = platform
        self._init_tokens = suppression.init_tokens
        suppressed_at_begin = suppression.suppress_tokens | suppression.begin_suppress_tokens
        masks = [
            ~token_bitmask(list(suppression.suppress_tokens), vocab_size),  # _SUPPRESS_MASK
            ~token_bitmask(list(suppressed_at_begin), vocab_size),  # _BEGIN_MASK
        ]
        # For each set of ids that an init token is chosen from, a mask that allows only those.
        self._index_allowing: dict[frozenset[int], int] = {}
        if init_tokens := self._init_tokens:
            choices = init_tokens.after_start + init_tokens.after_language
            choices += init_tokens.no_timestamps
            for ids in dict.fromkeys(choices):
                self._index_allowing[ids] = len(masks)
                masks.append(token_bitmask(list(ids), vocab_size))
        self._bitmasks = torch.from_numpy(np.stack(masks)).to(device)  # [masks, words]
        self._mask_index = memory.table()  # [slots]
        # By slot, while its mask still changes: (prompt length, mask index of each output token).
        # The last index holds for all later tokens.
        self._schedules: dict[int, tuple[int, list[int]]] = {}

    def wanted_by(self, request: Request) -> bool:
        return not picks_own_tokens(request)

    def check(self, request: Request) -> None:
        if self._init_tokens:
            requests_timestamps(request, self._init_tokens)

    def admit(self, sequence: Sequence) -> None:
        indices = [_NO_MASK]
        if self.wanted_by(sequence.request):
            missing = forced_tokens(sequence.request, self._init_tokens)
            indices = [self._index_allowing[ids] for ids in missing]
            indices += [_BEGIN_MASK, _SUPPRESS_MASK]
        self._schedules[sequence.slot] = (sequence.prompt_length, indices)

    def before_step(self, step: Step) -> None:
        if not self._schedules:
            return
        positions = step.start_positions + step.query_lens
        for slot, position in zip(step.slots.tolist(), positions.tolist(), strict=True):
            if slot not in self._schedules:
                continue
            prompt_length, indices = self._schedules[slot]
            num_outputs = max(position - prompt_length, 0)
            last = len(indices) - 1
            self._mask_index.set(slot, indices[min(num_outputs, last)])
            if num_outputs >= last:
                del self._schedules[slot]

    def release(self, slot: int) -> None:
        self._schedules.pop(slot, None)

    def apply(self, logits: Tensor, draws: SampleRows) -> None:
        # With a query length of 1, all of a request's draft positions read the same bitmask.
        # `_BEGIN_MASK` is for the first output, which follows a prefill and so has no drafts.
        draws = SampleRows(draws.slots, draws.positions)
        self._platform.mask_tokens(logits, draws, self._bitmasks, self._mask_index.data)


def picks_own_tokens(request: Request) -> bool:
    """A grammar or a list of allowed ids may need suppressed tokens, as JSON needs quotes."""
    params = request.params
    return params.structured_outputs is not None or params.allowed_token_ids is not None


def requests_timestamps(request: Request, init_tokens: InitTokens | None) -> bool:
    """`return_timestamps` in the request's `extra_args`, or else the checkpoint's."""
    default = bool(init_tokens and init_tokens.return_timestamps)
    given = (request.params.extra_args or {}).get("return_timestamps", default)
    return checks.flag("return_timestamps in extra_args", given)


def forced_tokens(request: Request, init_tokens: InitTokens | None) -> Choices:
    """The init tokens that the request's prompt omits."""
    if init_tokens is None:
        return ()
    last_token = request.prompt_token_ids[-1:].tolist()
    return init_tokens.missing_from(last_token, requests_timestamps(request, init_tokens))
