"""The towers of Idefics3 and LLaVA: SigLIP or CLIP over square tiles of one size."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.families.vision.tower import (
    PatchEmbedding,
    RunBlocks,
    VisionAttention,
    VisionBlock,
    VisionMLP,
    VisionTower,
)
from stepgraph.models.layers.basic import Embedding, LayerNorm, activation
from stepgraph.models.layers.linear import Linear, MergedLinear, meta_parameter


class TileTower(VisionTower):
    """Its `pixels` are [num_tiles, channels, tile_size, tile_size]. Configs are transformers'."""

    tokens_per_tile: int

    def __init__(self, config: Any, num_blocks: int, is_clip: bool) -> None:
        super().__init__()
        size = config.hidden_size
        self.hidden_size = size
        self.intermediate_size = config.intermediate_size
        self.tile_size = config.image_size
        self.patch_size = config.patch_size
        self.patches_per_side = config.image_size // config.patch_size
        self.patches_per_tile = self.patches_per_side**2 + is_clip
        patch_shape = (config.num_channels, config.patch_size, config.patch_size)
        self.patch_embedding = PatchEmbedding(size, patch_shape, bias=not is_clip)
        self.class_embedding = meta_parameter(size) if is_clip else None
        self.position_embedding = Embedding(self.patches_per_tile, size)
        make_norm = partial(LayerNorm, size, config.layer_norm_eps)
        self.pre_layrnorm = make_norm() if is_clip else nn.Identity()  # as checkpoints spell it
        self.blocks = nn.ModuleList(_block(config, make_norm) for _ in range(num_blocks))

    def _encode_tiles(self, pixels: Tensor, run_blocks: RunBlocks) -> Tensor:
        """The result of `forward`, as [num_tiles, patches_per_tile, columns]."""
        size = self.patch_size
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        x = self.patch_embedding(patches.flatten(0, 2)).unflatten(0, (len(pixels), -1))
        if self.class_embedding is not None:
            x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], 1)
        x = self.pre_layrnorm(x + self.position_embedding.weight)
        positions = torch.arange(x.shape[1], dtype=torch.int32, device=x.device).repeat(len(x))
        return run_blocks(x.flatten(0, 1), positions).unflatten(0, (len(x), -1))


class Idefics3Tower(TileTower):
    """SigLIP. A pixel shuffle makes one token of each square of `scale_factor` patches a side."""

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        super().__init__(vision, vision.num_hidden_layers, is_clip=False)
        self.scale_factor = config.scale_factor
        self.patches_per_token = config.scale_factor**2
        self.tokens_per_tile = self.patches_per_tile // self.patches_per_token
        self.feature_size = config.text_config.hidden_size
        self.post_layernorm = LayerNorm(self.hidden_size, vision.layer_norm_eps)
        self.projector = Linear(self.hidden_size * self.patches_per_token, self.feature_size)

    def encode(self, pixels: Tensor, grids: Tensor, run_blocks: RunBlocks) -> Tensor:
        x = self._encode_tiles(pixels, run_blocks)
        factor = self.scale_factor
        squares = x.view(-1, factor, self.patches_per_side // factor, factor * self.hidden_size)
        return self.projector(squares.transpose(1, 2).reshape(-1, self.projector.shape[1]))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x = batch.hidden
        for block in self.blocks:
            x = block(x, None, batch)
        return self.post_layernorm(x)


class LlavaTower(TileTower):
    """CLIP or SigLIP, up to the last block whose output the projector reads."""

    patches_per_token = 1

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        depth = vision.num_hidden_layers
        stated = config.vision_feature_layer
        listed = [stated] if isinstance(stated, int) else stated
        layers = [
            checks.integer("vision_feature_layer", layer, -depth - 1, depth) % (depth + 1)
            for layer in listed
        ]
        super().__init__(vision, max(layers), is_clip=vision.model_type == "clip_vision_model")
        self.feature_layers = tuple(layers)
        """For each input of the projector, how many blocks come before it."""
        drops_first = config.vision_feature_select_strategy == "default"
        self.tokens_per_tile = self.patches_per_tile - drops_first
        size = config.text_config.hidden_size
        self.feature_size = size
        self.projector = VisionMLP(
            (self.hidden_size * len(layers), size, size),
            _activation(config.projector_hidden_act, "projector_hidden_act"),
            bias=config.multimodal_projector_bias,
        )

    def encode(self, pixels: Tensor, grids: Tensor, run_blocks: RunBlocks) -> Tensor:
        x = self._encode_tiles(pixels, run_blocks)
        return self.projector(x[:, -self.tokens_per_tile :].flatten(0, 1))

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        states = [batch.hidden]
        for block in self.blocks:
            states.append(block(states[-1], None, batch))
        return torch.cat([states[layer] for layer in self.feature_layers], -1)


def _block(config: Any, make_norm: Callable[[], nn.Module]) -> VisionBlock:
    size = config.hidden_size
    qkv = MergedLinear(size, {"q_proj": size, "k_proj": size, "v_proj": size}, bias=True)
    sizes = (size, config.intermediate_size, size)
    mlp = VisionMLP(sizes, _activation(config.hidden_act, "hidden_act in vision_config"))
    return VisionBlock(VisionAttention(qkv, config.num_attention_heads), mlp, make_norm)


def _activation(name: str, field: str) -> Callable[[Tensor], Tensor]:
    return _quick_gelu if name == "quick_gelu" else activation(name, field)


def _quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)
