"""What a recurrent layer keeps for a sequence. This module needs no torch.

A sequence has one *entry* in each of a layer's state tensors. Keys and values are appended, but a
recurrent state is overwritten, and a rejected draft could not be taken out of it again. So, as in
ReplaySSM, an entry holds a *checkpoint* of the state and a *ring* of the inputs since then.

A decode step computes its outputs from both, and appends to the ring, whose index is the position
modulo its length. Every `checkpoint_interval` tokens the accepted inputs are folded into the
checkpoint. A rollback needs no work: the next step writes over the rejected inputs.
"""

import abc
from dataclasses import dataclass
from typing import NamedTuple

MAX_QUERY_LEN = 16
"""Of a verify step. Longer rows and their rings would overflow a program's shared memory."""


class StateTensor(NamedTuple):
    """One entry of a state tensor."""

    shape: tuple[int, ...]
    is_float32: bool  # otherwise it has the model's dtype


class StateSpec(abc.ABC):
    """A recurrent layer declares one. `query_len` is the engine's: 1 plus its drafts."""

    @abc.abstractmethod
    def tensors(self, checkpoint_interval: int, query_len: int) -> tuple[StateTensor, ...]: ...

    def best_checkpoint_interval(self, query_len: int) -> int:
        """The kernels read the ring as one tile, which should not exceed 16 tokens."""
        return 16 if query_len == 1 else 8


@dataclass(frozen=True)
class ConvSpec(StateSpec):
    """A causal convolution's state is only a ring of its last inputs."""

    num_channels: int
    kernel_size: int

    def tensors(self, checkpoint_interval: int, query_len: int) -> tuple[StateTensor, ...]:
        # A step writes `query_len` inputs, and may take a snapshot `query_len - 1` tokens back.
        ring_len = self.kernel_size - 1 + 2 * query_len - 1
        return (StateTensor((ring_len, self.num_channels), is_float32=False),)


@dataclass(frozen=True)
class WindowSpec(StateSpec):
    """A ring of a sequence's last inputs. A token reads `size` of them, its own included."""

    num_channels: int
    size: int

    def tensors(self, checkpoint_interval: int, query_len: int) -> tuple[StateTensor, ...]:
        return ConvSpec(self.num_channels, self.size).tensors(checkpoint_interval, query_len)


@dataclass(frozen=True)
class LinearAttentionSpec(StateSpec):
    """Gated delta net or Mamba-2. The ring has each token's keys, values and log decays."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int

    def tensors(self, checkpoint_interval: int, query_len: int) -> tuple[StateTensor, ...]:
        ring_len = _scan_ring_len(checkpoint_interval, query_len)
        num_inputs = self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim
        return (
            StateTensor((self.num_value_heads, self.value_dim, self.key_dim), is_float32=True),
            StateTensor((ring_len, num_inputs), is_float32=False),
            StateTensor((ring_len, self.num_value_heads), is_float32=True),
        )


@dataclass(frozen=True)
class SelectiveScanSpec(StateSpec):
    """Mamba-1. The ring has each token's x and B, and its time steps."""

    num_channels: int
    state_size: int

    def tensors(self, checkpoint_interval: int, query_len: int) -> tuple[StateTensor, ...]:
        ring_len = _scan_ring_len(checkpoint_interval, query_len)
        return (
            StateTensor((self.num_channels, self.state_size), is_float32=True),
            StateTensor((ring_len, self.num_channels + self.state_size), is_float32=False),
            StateTensor((ring_len, self.num_channels), is_float32=True),
        )

    def best_checkpoint_interval(self, query_len: int) -> int:
        """Its state is small, and its inputs can only be replayed one after another."""
        return 1


def max_unfolded(ring_len: int) -> int:
    """The most tokens that a checkpoint is behind: its ring, less one row's new tokens."""
    return max(16, 2 * ring_len // 3)


def _scan_ring_len(checkpoint_interval: int, query_len: int) -> int:
    """What a fold leaves, what the step after it accepts, and what the next step writes."""
    return max(checkpoint_interval, query_len) - 1 + 2 * query_len
