"""What all vision towers share: their interface to the engine, and a ViT's block."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from stepgraph.kernels.batch import Batch
from stepgraph.models.layers.attention import EncoderAttention, split_heads
from stepgraph.models.layers.linear import Linear, meta_parameter


class RunBlocks(Protocol):
    """Runs a tower's compiled `forward`, on a batch whose tokens are patches.

    The patches that attend to each other are consecutive, and their `positions` start at 0.
    """

    def __call__(self, hidden: Tensor, positions: Tensor, *token_inputs: Tensor) -> Tensor: ...


class VisionTower(nn.Module):
    """A ViT and its projector. `forward` is the blocks, which are compiled as a model of their own.

    What comes before and after them has other shapes for each image, and is in `encode`.
    """

    hidden_size: int
    intermediate_size: int
    patches_per_token: int
    feature_size: int
    """The columns that `encode` gives each token."""

    def example_token_inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        """One patch's example of the `Batch.token_inputs` that `forward` reads."""
        return ()

    def encode(self, pixels: Tensor, grids: Tensor, run_blocks: RunBlocks) -> Tensor:
        """From several images' concatenated `pixels` to [num_image_tokens, feature_size].

        `grids` is [num_images, 2] int32: the rows and columns of each image's tokens.
        """
        raise NotImplementedError

    def activation_elements(self) -> int:
        """An upper bound on what `encode` holds at once for one patch, in the model's dtype."""
        features = self.feature_size // self.patches_per_token
        indices = 512  # such as its positions, cosines and sines
        return 10 * self.hidden_size + 3 * self.intermediate_size + features + indices


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its kernel's size, as a GEMM over flattened patches."""

    def __init__(self, size: int, patch_shape: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        self.weight = meta_parameter(size, *patch_shape)
        self.bias = meta_parameter(size) if bias else None

    def forward(self, patches: Tensor) -> Tensor:
        """From [num_patches, *patch_shape], with any strides and dtype, to [num_patches, size]."""
        dense = patches.to(self.weight.dtype, memory_format=torch.contiguous_format)
        return nn.functional.linear(dense.flatten(1), self.weight.flatten(1), self.bias)


class VisionAttention(nn.Module):
    """`qkv` gives the queries, keys and values side by side."""

    def __init__(self, qkv: Linear, num_heads: int) -> None:
        super().__init__()
        size = qkv.shape[1]
        if size % num_heads:
            raise ValueError(f"the vision tower's size of {size} does not fit {num_heads} heads")
        self.size = size
        self.qkv = qkv
        self.attention = EncoderAttention(size // num_heads, rows_are_images=True)
        self.proj = Linear(size, size, bias=True)

    def forward(self, x: Tensor, cos_sin: Tensor | None, batch: Batch) -> Tensor:
        head_dim = self.attention.head_size
        # `Linear.forward` leaves queries and keys in one tensor, which `MergedLinear` would split.
        parts = Linear.forward(self.qkv, x).split([2 * self.size, self.size], dim=-1)
        query_and_key, value = (split_heads(part, head_dim) for part in parts)
        if cos_sin is not None:
            query_and_key = torch.ops.stepgraph.rotate_patches(
                query_and_key, cos_sin, batch.platform
            )
        query, key = query_and_key.chunk(2, dim=1)
        return self.proj(self.attention(query, key, value, batch))


class VisionMLP(nn.Module):
    def __init__(
        self,
        sizes: tuple[int, int, int],
        activation: Callable[[Tensor], Tensor],
        bias: bool = True,
    ) -> None:
        """`sizes` are those of its input, its intermediate and its output."""
        super().__init__()
        self.linear_fc1 = Linear(sizes[0], sizes[1], bias=bias)
        self.activation = activation
        self.linear_fc2 = Linear(sizes[1], sizes[2], bias=bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        return self.linear_fc2(self.activation(self.linear_fc1(x)))


class VisionBlock(nn.Module):
    def __init__(
        self, attn: VisionAttention, mlp: nn.Module, make_norm: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.norm1 = make_norm()
        self.attn = attn
        self.norm2 = make_norm()
        self.mlp = mlp

    def forward(self, x: Tensor, cos_sin: Tensor | None, batch: Batch) -> Tensor:
        x = x + self.attn(self.norm1(x), cos_sin, batch)
        return x + self.mlp(self.norm2(x), batch)


def number_runs(positions: Tensor) -> Tensor:
    """`Batch.owners` for runs of patches, each of which starts at position 0."""
    return (positions == 0).cumsum(0, dtype=torch.int32) - 1
