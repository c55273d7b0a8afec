"""Running the compiled vision tower on batches of images."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stepgraph.compile.compiler import CompiledModel
from stepgraph.models.families.vision.tower import VisionTower, number_runs
from stepgraph.runtime.multimodal.images.processor import ImageLayout, ImageProcessor
from stepgraph.runtime.runner.model_compiler import ModelCompiler
from stepgraph.runtime.runner.transfer import upload

_WARM_UP_SIDES = (64, 128, 192, 256, 512, 1024)
"""In pixels. A linear layer's kernel depends on the number of patches."""


class ImageEncoder:
    """Owns the tower's compiled program."""

    def __init__(
        self,
        tower: VisionTower,
        processor: ImageProcessor,
        compiler: ModelCompiler,
        max_tokens: int,
        is_batched: bool,
    ) -> None:
        """A batch has up to `max_tokens` image tokens or, without `is_batched`, one image."""
        self._tower = tower
        self._processor = processor
        self._compiler = compiler
        self._max_tokens = max_tokens
        self._is_batched = is_batched
        self._device = compiler.buffers.tokens.device

    @functools.cached_property
    def compiled(self) -> CompiledModel:
        tower = self._tower
        return self._compiler.compile(
            tower,
            dump_folder="encoder",
            hidden=self._compiler.buffers.hidden.new_zeros((1, tower.hidden_size)),
            # CLIP's class token is a patch too.
            max_tokens=self._max_tokens * (tower.patches_per_token + 1),
            token_inputs=tower.example_token_inputs(self._device),
        )

    def encode(self, layouts: list[ImageLayout], pixels: list[Tensor]) -> list[Tensor]:
        """Each image's features [num_tokens, feature_size], in memory of their own."""
        features = []
        for batch in self._batches(layouts):
            grids = upload(np.array([layout.grid for layout in layouts[batch]]), self._device)
            normalized = self._processor.normalize(self._upload(pixels[batch]))
            encoded = self._tower.encode(normalized, grids, self._run_blocks)
            parts = encoded.split([layout.num_tokens for layout in layouts[batch]])
            features += [part.clone() for part in parts]
        return features

    def warm_up(self) -> None:
        sides = _WARM_UP_SIDES if self._device.type == "cuda" else _WARM_UP_SIDES[:1]
        layouts = [self._processor.layout((side, side)) for side in sides]
        for layout in {layout.grid: layout for layout in layouts}.values():
            if layout.num_tokens <= self._max_tokens:
                dtype = self._processor.pixel_dtype
                self.encode([layout], [torch.zeros(layout.pixel_shape, dtype=dtype, device="cpu")])

    def _batches(self, layouts: list[ImageLayout]) -> Iterator[slice]:
        start = 0
        num_tokens = 0
        for index, layout in enumerate(layouts):
            num_tokens += layout.num_tokens
            if index > start and (num_tokens > self._max_tokens or not self._is_batched):
                yield slice(start, index)
                start = index
                num_tokens = layout.num_tokens
        yield slice(start, len(layouts))

    def _upload(self, parts: list[Tensor]) -> Tensor:
        """Concatenated, through pinned memory. NumPy copies them without waking torch's threads."""
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        is_cuda = self._device.type == "cuda"
        staged = torch.empty(shape, dtype=parts[0].dtype, device="cpu", pin_memory=is_cuda)
        arrays = [part.view(torch.uint8).numpy() for part in parts]
        np.concatenate(arrays, out=staged.view(torch.uint8).numpy())
        return staged.to(self._device, non_blocking=is_cuda)

    def _run_blocks(self, hidden: Tensor, positions: Tensor, *token_inputs: Tensor) -> Tensor:
        owners = number_runs(positions)
        batch = replace(
            self._compiler.buffers.batch(1, 1, decode=False),
            positions=positions,
            owners=owners,
            hidden=hidden.contiguous(),
            token_inputs=token_inputs,
        )
        # The tower ignores the values of its first argument, which gives the number of patches.
        return self.compiled.forward(owners, batch)
