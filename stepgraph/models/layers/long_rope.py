"""The model's side of LongRoPE, which has factors for short sequences and others for long ones."""

import torch
from torch import Tensor, nn


class LongRopeSwitch(nn.Module):
    """Owns the flags that say which tokens of a step take the long factors.

    Until `allocate` is called, all tokens do. A draft model never calls it, because its choice of
    factors cannot change the output.
    """

    def __init__(self, short_context: int) -> None:
        """`short_context` is the most tokens that the short factors apply to."""
        super().__init__()
        self.short_context = short_context
        self.is_long: Tensor | None = None

    def allocate(self, max_tokens: int, device: torch.device) -> Tensor:
        """Call it before the model is compiled. Returns the flags, for the engine to fill."""
        self.is_long = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        return self.is_long

    def forward(self, short: Tensor, long: Tensor) -> Tensor:
        """Each token's row of `short` or of `long`, which are [..., num_tokens, rope_dim]."""
        if self.is_long is None:
            return long
        # Index with a clamp: a slice would specialize the trace on the buffer's size, and
        # Inductor autotunes with more tokens than the buffer has.
        tokens = torch.arange(short.shape[-2], device=short.device)
        is_long = self.is_long[tokens.clamp(max=len(self.is_long) - 1)]
        return torch.where(is_long[:, None] != 0, long, short)


def find_long_rope(model: nn.Module) -> LongRopeSwitch | None:
    """None unless the model has LongRoPE, and a context that goes beyond its short factors."""
    return next((x for x in model.modules() if isinstance(x, LongRopeSwitch)), None)
