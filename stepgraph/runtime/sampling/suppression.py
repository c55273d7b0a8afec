"""A checkpoint's `suppress_tokens` and `begin_suppress_tokens`, and Whisper's init tokens."""

import numpy as np
import torch
from torch import Tensor

from stepgraph.kernels.batch import Draws
from stepgraph.kernels.platforms import Platform
from stepgraph.models.loading.generation_config import Suppression
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.runner.slot_memory import SlotMemory
from stepgraph.runtime.sampling.stage import PLAIN, Stage
from stepgraph.runtime.scheduler.scheduler import Step

_NO_MASK = -1
_SUPPRESS_MASK = 0
_BEGIN_MASK = 1


class SuppressTokens(Stage):
    """Owns a few fixed token masks, and the index of the one that each slot uses.

    The index changes only over a sequence's first tokens. The host knows their positions without
    seeing them, so a step costs one masking kernel.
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
        self._init_tokens = init = suppression.init_tokens
        masks = [
            ~_flags(suppression.suppress_tokens, vocab_size),
            ~_flags(suppression.suppress_tokens | suppression.begin_suppress_tokens, vocab_size),
        ]
        self._mask_allowing: dict[frozenset[int], int] = {}
        for ids in dict.fromkeys(init.after_start + init.after_language if init else ()):
            self._mask_allowing[ids] = len(masks)
            masks.append(_flags(ids, vocab_size))
        packed = np.packbits(np.stack(masks), axis=1, bitorder="little").view(np.int32)
        self._masks = torch.from_numpy(packed).to(device)
        self._mask_of = memory.table()
        # By slot, while its mask still changes: the prompt's length, and a mask for each output.
        self._schedules: dict[int, tuple[int, list[int]]] = {}

    def wanted_by(self, request: Request) -> bool:
        """A request that lists its own tokens may need suppressed ones, as JSON needs quotes."""
        params = request.params
        return params.structured_outputs is None and params.allowed_token_ids is None

    def admit(self, sequence: Sequence) -> None:
        masks = [_NO_MASK]
        if self.wanted_by(sequence.request):
            ending = sequence.request.prompt_ids[-1:].tolist()
            missing = self._init_tokens.missing_from(ending) if self._init_tokens else ()
            masks = [*(self._mask_allowing[ids] for ids in missing), _BEGIN_MASK, _SUPPRESS_MASK]
        self._schedules[sequence.slot] = (sequence.prompt_length, masks)

    def before_step(self, step: Step) -> None:
        if not self._schedules:
            return
        positions = step.start_positions + step.query_lens
        for slot, position in zip(step.slots.tolist(), positions.tolist(), strict=True):
            if slot not in self._schedules:
                continue
            prompt_length, masks = self._schedules[slot]
            index = min(max(position - prompt_length, 0), len(masks) - 1)
            self._mask_of.set(slot, masks[index])
            if index == len(masks) - 1:
                del self._schedules[slot]

    def release(self, slot: int) -> None:
        self._schedules.pop(slot, None)

    def apply(self, scores: Tensor, draws: Draws) -> None:
        # The first output follows a prompt chunk, which has no drafts, so a row's drafts share one.
        draws = Draws(draws.slots, draws.positions)
        self._platform.mask_tokens(scores, draws, self._masks, self._mask_of.data)


def _flags(ids: frozenset[int], vocab_size: int) -> np.ndarray:
    """True at `ids`, padded to whole 32-bit words."""
    flags = np.zeros(-(-vocab_size // 32) * 32, bool)
    flags[list(ids)] = True
    return flags
