"""Qwen's towers: a ViT with 2-D RoPE over a whole image of any size, and an MLP that merges.

`pixels` is [num_patches, patch_size, patch_size, channels]. The patches of one token, a square of
`spatial_merge_size` a side, are consecutive, and tokens are in reading order.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.kernels.host_math import round_up
from stepgraph.models.config import ModelConfig, check_types, resolve_fields
from stepgraph.models.families.llama import GatedMLP
from stepgraph.models.families.vision.tower import (
    PatchEmbedding,
    RunBlocks,
    VisionAttention,
    VisionBlock,
    VisionMLP,
    VisionTower,
    number_runs,
)
from stepgraph.models.layers.basic import Embedding, LayerNorm, RMSNorm, activation
from stepgraph.models.layers.linear import Linear

_NORM_EPS = 1e-6
_SHARED_DEFAULTS: dict[str, Any] = {
    "num_heads": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
}


class _Patches(NamedTuple):
    """Where each patch of a batch lies. All are int32."""

    image: Tensor  # [num_patches]
    position: Tensor  # [num_patches] within its image
    coordinates: Tensor  # [num_patches, 2] its row and its column
    grid: Tensor  # [num_patches, 2] its image's rows and columns of patches


class QwenTower(VisionTower):
    defaults: ClassVar[dict[str, Any]]
    inv_freq: Tensor  # [head_dim / 4] for the rows, and again for the columns

    def __init__(self, config: ModelConfig, has_patch_bias: bool) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        self.intermediate_size = config.intermediate_size
        self.patch_size = config.patch_size
        self.merge_size = config.spatial_merge_size
        self.patches_per_token = self.merge_size**2
        self.head_dim = config.hidden_size // config.num_heads
        shape = (3, config.temporal_patch_size, config.patch_size, config.patch_size)
        self.patch_embed = PatchEmbedding(config.hidden_size, shape, has_patch_bias)
        half = self.head_dim // 2
        exponents = torch.arange(0, half, 2, dtype=torch.float32, device="cpu") / half
        self.register_buffer("inv_freq", config.rope["rope_theta"] ** -exponents, persistent=False)

    @classmethod
    def read_config(cls, vision_config: Any) -> ModelConfig:
        stated = checks.mapping("vision_config", vision_config)
        aliases = {"num_attention_heads": "num_heads"}
        fields = resolve_fields(stated, cls.defaults, aliases, {"in_channels": (3,)})
        check_types(fields, cls.defaults)
        config = ModelConfig(fields)
        checks.choice("rope_type in vision_config", config.rope["rope_type"], ["axial", "default"])
        return config

    def convert_weight(self, checkpoint_name: str, tensor: Tensor) -> Tensor:
        return tensor

    def example_token_inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        return (torch.zeros(1, self.head_dim, dtype=torch.float32, device=device),)

    def _attention(self, config: ModelConfig) -> VisionAttention:
        qkv = Linear(self.hidden_size, 3 * self.hidden_size, bias=True)
        return VisionAttention(qkv, config.num_heads)

    def _merger_mlp(self, config: ModelConfig) -> VisionMLP:
        size = self.hidden_size * self.patches_per_token
        return VisionMLP((size, size, config.out_hidden_size), F.gelu)

    def _embed(self, pixels: Tensor) -> Tensor:
        """An image counts as a video whose frames are equal."""
        frames = pixels.permute(0, 3, 1, 2)[:, :, None]
        return self.patch_embed(frames.expand(-1, *self.patch_embed.weight.shape[1:]))

    def _locate(self, grids: Tensor, num_patches: int) -> _Patches:
        counts = grids[:, 0] * grids[:, 1] * self.patches_per_token
        ends = counts.cumsum(0, dtype=torch.int32)
        patch = torch.arange(num_patches, dtype=torch.int32, device=grids.device)
        image = torch.searchsorted(ends, patch, right=True, out_int32=True)
        index = patch - (ends - counts)[image]
        grid = grids[image]
        token = index // self.patches_per_token
        in_token = index % self.patches_per_token
        row = token // grid[:, 1] * self.merge_size + in_token // self.merge_size
        column = token % grid[:, 1] * self.merge_size + in_token % self.merge_size
        return _Patches(image, index, torch.stack([row, column], 1), grid * self.merge_size)

    def _cos_sin(self, coordinates: Tensor) -> Tensor:
        angles = (coordinates[:, :, None] * self.inv_freq).flatten(1)
        return torch.cat([angles.cos(), angles.sin()], 1)


class Qwen25Tower(QwenTower):
    """Qwen2.5-VL's. Most blocks attend within square windows, so patches are sorted by window."""

    defaults: ClassVar = _SHARED_DEFAULTS | {
        "depth": 32,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, has_patch_bias=False)
        self.feature_size = config.out_hidden_size
        # Rows of the published 3,420 elements are not aligned, which slows GEMMs several times.
        self.padding = round_up(config.intermediate_size, 64) - config.intermediate_size
        self.intermediate_size += self.padding
        tokens_per_side = config.window_size // self.merge_size // self.patch_size
        self.window_side = checks.integer("a window's tokens", tokens_per_side, 1) * self.merge_size
        self.full_attention_blocks = tuple(config.fullatt_block_indexes)
        make_norm = partial(RMSNorm, self.hidden_size, _NORM_EPS)
        make_mlp = partial(GatedMLP, config, self.intermediate_size, bias=True)
        self.blocks = nn.ModuleList(
            VisionBlock(self._attention(config), make_mlp(), make_norm) for _ in range(config.depth)
        )
        self.norm = make_norm()
        self.merger = self._merger_mlp(config)

    def convert_weight(self, checkpoint_name: str, tensor: Tensor) -> Tensor:
        """The MLPs' padding is zeros, so it adds nothing."""
        if checkpoint_name.endswith(("gate_proj.weight", "up_proj.weight")):
            return F.pad(tensor, (0, 0, 0, self.padding))
        if checkpoint_name.endswith(("gate_proj.bias", "up_proj.bias", "down_proj.weight")):
            return F.pad(tensor, (0, self.padding))
        return tensor

    def example_token_inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        """After RoPE's cosines and sines, the `positions` and `owners` of windows."""
        windows = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
        return *super().example_token_inputs(device), *windows

    def encode(self, pixels: Tensor, grids: Tensor, run_blocks: RunBlocks) -> Tensor:
        patches = self._locate(grids, len(pixels))
        window_row, window_column = (patches.coordinates // self.window_side).long().unbind(1)
        window = (patches.image.long() << 40) + (window_row << 20) + window_column
        window, order = window.sort(stable=True)
        patch = torch.arange(len(window), dtype=torch.int32, device=window.device)
        in_window = patch - torch.searchsorted(window, window, out_int32=True)

        cos_sin = self._cos_sin(patches.coordinates[order])
        x = self._embed(pixels)[order]
        x = run_blocks(x, patches.position, cos_sin, in_window, number_runs(in_window))
        features = self.merger(x.view(-1, self.patches_per_token * self.hidden_size))
        token_order = order[:: self.patches_per_token] // self.patches_per_token
        return torch.empty_like(features).index_copy_(0, token_order, features)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        cos_sin, positions, owners = batch.token_inputs
        windows = replace(batch, positions=positions, owners=owners)
        x = batch.hidden
        for index, block in enumerate(self.blocks):
            x = block(x, cos_sin, batch if index in self.full_attention_blocks else windows)
        return self.norm(x)


class Qwen3Tower(QwenTower):
    """Qwen3-VL's, with a table of position embeddings that is resized to each image.

    With DeepStack, some blocks' outputs have mergers of their own, whose results follow the last
    block's in the features' columns.
    """

    defaults: ClassVar = _SHARED_DEFAULTS | {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, has_patch_bias=True)
        size = self.hidden_size
        self.pos_embed = Embedding(config.num_position_embeddings, size)
        make_norm = partial(LayerNorm, size, _NORM_EPS)
        mlp_activation = activation(config.hidden_act, "hidden_act in vision_config")
        make_mlp = partial(VisionMLP, (size, self.intermediate_size, size), mlp_activation)
        self.blocks = nn.ModuleList(
            VisionBlock(self._attention(config), make_mlp(), make_norm) for _ in range(config.depth)
        )
        self.norm = make_norm()
        self.merger = self._merger_mlp(config)

        self.deepstack_blocks = deepstack_blocks(config)
        self.deepstack_merger_list = nn.ModuleList()
        for _ in self.deepstack_blocks:
            merger = self._merger_mlp(config)
            merger.norm = LayerNorm(size * self.patches_per_token, _NORM_EPS)
            self.deepstack_merger_list.append(merger)
        self.feature_size = config.out_hidden_size * (1 + len(self.deepstack_blocks))

    def encode(self, pixels: Tensor, grids: Tensor, run_blocks: RunBlocks) -> Tensor:
        patches = self._locate(grids, len(pixels))
        x = self._embed(pixels)
        x += self._position_embeddings(patches).to(x.dtype)
        outputs = run_blocks(x, patches.position, self._cos_sin(patches.coordinates))
        size = self.patches_per_token * self.hidden_size
        last, *earlier = outputs.split(self.hidden_size, dim=1)
        features = [self.merger(last.reshape(-1, size))]
        merger: Any
        for merger, output in zip(self.deepstack_merger_list, earlier, strict=True):
            features.append(merger(merger.norm(output.reshape(-1, size))))
        return torch.cat(features, 1)

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        (cos_sin,) = batch.token_inputs
        x = batch.hidden
        earlier = []
        for index, block in enumerate(self.blocks):
            x = block(x, cos_sin, batch)
            if index in self.deepstack_blocks:
                earlier.append(x)
        return torch.cat([self.norm(x), *earlier], -1) if earlier else self.norm(x)

    def _position_embeddings(self, patches: _Patches) -> Tensor:
        """Bilinear interpolation in float32, with the table's corners at the image's."""
        side = math.isqrt(self.pos_embed.num_embeddings)
        source = patches.coordinates.float() * (side - 1) / (patches.grid - 1).clamp(min=1)
        before = source.int()
        fraction = source - before
        # Both are [num_patches, row or column, before or after].
        neighbors = torch.stack([before, (before + 1).clamp(max=side - 1)], 2)
        weights = torch.stack([1 - fraction, fraction], 2)
        entries = neighbors[:, 0, :, None] * side + neighbors[:, 1, None, :]
        entry_weights = weights[:, 0, :, None] * weights[:, 1, None, :]
        table = self.pos_embed.weight.float()
        return F.embedding_bag(
            entries.flatten(1), table, mode="sum", per_sample_weights=entry_weights.flatten(1)
        )


class Qwen35Tower(Qwen3Tower):
    """Qwen3.5's, which has no DeepStack."""

    @classmethod
    def read_config(cls, vision_config: Any) -> ModelConfig:
        fields = super().read_config(vision_config).fields
        return ModelConfig(fields | {"deepstack_visual_indexes": []})


def deepstack_blocks(config: ModelConfig) -> tuple[int, ...]:
    name = "deepstack_visual_indexes"
    listed = checks.listed(name, config.get(name, []))
    blocks = [checks.integer(f"a block in {name}", x, 0, config.depth - 1) for x in listed]
    if blocks != sorted(set(blocks)):
        checks.refuse(name, "in rising order", blocks)
    return tuple(blocks)
