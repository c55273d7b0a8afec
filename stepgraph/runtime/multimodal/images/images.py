"""Images in prompts. The vision tower encodes each one when a step first needs its features."""

import functools
import hashlib
import itertools
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepgraph.models.families.vision_language import VisionLanguageModel
from stepgraph.runtime.engine.modality import Modality
from stepgraph.runtime.multimodal.images.reader import ImageItem, ImageReader
from stepgraph.runtime.request import EmbeddingRange, Request

_PROCESSOR_CACHE_SIZE = 8
"""How many processor outputs are cached. One of SmolVLM's takes up to 90 MB."""
_TOKEN_CACHE_SIZE = 4096
"""How many image sizes have their token ids cached."""


class _PlacedImage(NamedTuple):
    item: ImageItem
    positions: np.ndarray  # of its image tokens in the prompt


class Images(Modality):
    """Expands image placeholders into tokens, and supplies their input embeddings.

    It owns the image processor, and an LRU cache of image features (vLLM's encoder cache).
    """

    name = "image"

    def __init__(
        self,
        model: VisionLanguageModel,
        reader: ImageReader,
        processor: Any,
        processor_options: dict[str, Any],
        block_size: int,
        cache_bytes: int,
    ) -> None:
        self._model = model
        self._reader = reader
        self._block_size = block_size
        self.image_token: str = processor.image_token
        self.chat_template = processor.chat_template
        self._process = functools.lru_cache(_PROCESSOR_CACHE_SIZE)(
            functools.partial(_process, reader, processor, processor_options)
        )
        settings = processor.image_processor.to_json_string(), sorted(processor_options.items())
        self._settings_digest = hashlib.sha256(repr(settings).encode()).digest()
        self._tokens_by_size: dict[tuple[int, int], np.ndarray] = {}
        self._feature_cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self._cache_bytes = cache_bytes

    def dummy_run(self) -> None:
        """Encode a large square, which is the shape that has the most tiles."""
        square = self._reader.read(self._reader.pillow.new("RGB", (2048, 2048), "grey"))
        self._tokens_for(square)
        self._features(square)
        self._feature_cache.clear()

    def attach(self, tokens: np.ndarray, items: list[Any]) -> tuple[np.ndarray, list[_PlacedImage]]:
        """Replace each placeholder with its image's tokens."""
        image_token_id = self._model.image_token_id
        placeholders = np.flatnonzero(tokens == image_token_id)
        if len(placeholders) != len(items):
            raise ValueError(
                f"the prompt has {len(placeholders)} of the placeholder {self.image_token}, and "
                f"multi_modal_data has {len(items)} images; write one for each image"
            )
        images = [self._reader.read(item) for item in items]
        parts = []
        placed = []
        start = 0
        num_added = 0  # how much longer the earlier images have made the prompt
        for placeholder, image in zip(placeholders.tolist(), images, strict=True):
            image_tokens = self._tokens_for(image)
            parts += [tokens[start:placeholder], image_tokens]
            offsets = np.flatnonzero(image_tokens == image_token_id)
            placed.append(_PlacedImage(image, placeholder + num_added + offsets))
            start = placeholder + 1
            num_added += len(image_tokens) - 1
        return np.concatenate([*parts, tokens[start:]]), placed

    def check(self, request: Request) -> None:
        """Register each image's input embeddings, and add the image to the block hashes."""
        contents = request.block_extra_keys
        for item, positions in request.media:
            # Separator tokens between tiles split an image's tokens into contiguous runs.
            breaks = (np.flatnonzero(np.diff(positions) > 1) + 1).tolist()
            for start, end in itertools.pairwise([0, *breaks, len(positions)]):
                fetch = functools.partial(self._feature_slice, item, start)
                request.input_embeddings.append(
                    EmbeddingRange(int(positions[start]), end - start, fetch)
                )
            # Block hashes are chained, so the image's first block is enough.
            block = positions[0] // self._block_size
            contents += [b""] * (block + 1 - len(contents))
            contents[block] += item.digest + self._settings_digest

    def on_cache_reset(self) -> None:
        self._feature_cache.clear()

    def _tokens_for(self, item: ImageItem) -> np.ndarray:
        """The token ids that replace an image's placeholder. They depend only on its size."""
        tokens = self._tokens_by_size.get(item.size)
        if tokens is not None:
            return tokens
        tokens = self._process(item)["input_ids"][0].int().numpy()
        num_tokens = (tokens == self._model.image_token_id).sum()
        tokens_per_tile = self._model.tokens_per_tile
        if not num_tokens or num_tokens % tokens_per_tile:
            raise ValueError(
                f"the processor gives an image {num_tokens} tokens, and the model sees "
                f"{tokens_per_tile} in a tile; check that processor_config.json belongs to this "
                "checkpoint"
            )
        if len(self._tokens_by_size) >= _TOKEN_CACHE_SIZE:
            self._tokens_by_size.clear()
        self._tokens_by_size[item.size] = tokens
        return tokens

    def _feature_slice(self, item: ImageItem, offset: int, begin: int, end: int) -> Tensor:
        return self._features(item)[offset + begin : offset + end]

    def _features(self, item: ImageItem) -> Tensor:
        """[num_image_tokens, hidden_size], from the cache or else from the vision tower."""
        cache = self._feature_cache
        if item.digest not in cache:
            weight = self._model.lm_head.weight
            inputs = {
                name: x.to(weight.device, weight.dtype if x.is_floating_point() else None)
                for name, x in self._process(item).items()
                if name.startswith("pixel_")
            }
            cache[item.digest] = self._model.encode_image(inputs)
            used_bytes = sum(features.nbytes for features in cache.values())
            # The newest image stays even over budget, since the next prefill chunk may need it.
            while used_bytes > self._cache_bytes and len(cache) > 1:
                _, evicted = cache.popitem(last=False)
                used_bytes -= evicted.nbytes
        cache.move_to_end(item.digest)
        return cache[item.digest]


def _process(reader: ImageReader, processor: Any, options: dict[str, Any], item: ImageItem) -> Any:
    try:
        with torch.device("cpu"):
            return processor(
                images=[reader.pixels(item)],
                text=processor.image_token,
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
    except Exception as error:  # an odd size or a bad setting can raise any type
        width, height = item.size
        raise ValueError(
            f"the processor fails on an image of {width} by {height}: {error}"
        ) from error
