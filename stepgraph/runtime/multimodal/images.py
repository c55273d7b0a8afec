"""Images in prompts. Each is processed and seen only when a step first needs its rows."""

import functools
import hashlib
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepgraph.models.families.vision_language import VisionLanguageModel
from stepgraph.runtime.multimodal.image_reader import ImageReader, Picture
from stepgraph.runtime.multimodal.modality import Modality
from stepgraph.runtime.request import EmbeddingRange, Request

_KEPT_PROCESSED = 8
"""An image of SmolVLM's takes up to 90 MB once it is processed."""
_KEPT_SIZES = 4096


class _Placed(NamedTuple):
    picture: Picture
    positions: np.ndarray


class Images(Modality):
    name = "image"

    def __init__(
        self, model: VisionLanguageModel, reader: ImageReader, processor: Any, options: dict[str,
        Any],
        block_size: int, cache_bytes: int,
    ) -> None:  # fmt: skip
        """`options` go to the `processor`."""
        self._model, self._reader, self._block_size = model, reader, block_size
        self.image_token: str = processor.image_token
        self.chat_template = processor.chat_template
        self._process = functools.lru_cache(_KEPT_PROCESSED)(
            functools.partial(_process, reader, processor, options)
        )
        settings = processor.image_processor.to_json_string(), sorted(options.items())
        self._settings = hashlib.sha256(repr(settings).encode()).digest()
        self._tokens_by_size: dict[tuple[int, int], np.ndarray] = {}
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()
        self._cache_bytes = cache_bytes

    def dummy_run(self) -> None:
        """A square is cut into the most tiles."""
        square = self._reader.read(self._reader.pillow.new("RGB", (2048, 2048), "grey"))
        self._tokens_for(square)
        self._rows(square, 0, 0, 0)
        self._features.clear()

    def attach(self, tokens: np.ndarray, given: list[Any]) -> tuple[np.ndarray, list[_Placed]]:
        (places,) = (tokens == self._model.image_token).nonzero()
        if len(places) != len(given):
            raise ValueError(
                f"the prompt has {len(places)} of the placeholder {self.image_token}, and "
                f"multi_modal_data has {len(given)} images; write one for each image"
            )
        pictures, parts, start = list(map(self._reader.read, given)), [], 0
        for place, picture in zip(places.tolist(), pictures, strict=True):
            parts += [tokens[start:place], self._tokens_for(picture)]
            start = place + 1
        tokens = np.concatenate([*parts, tokens[start:]])
        counts = np.cumsum([(x == self._model.image_token).sum() for x in parts[1::2]], dtype=int)
        positions = np.split((tokens == self._model.image_token).nonzero()[0], counts)
        return tokens, list(map(_Placed, pictures, positions))

    def check(self, request: Request) -> None:
        contents = request.block_contents
        for picture, positions in request.media:
            offsets = [0, *((np.diff(positions) > 1).nonzero()[0] + 1).tolist()]
            for offset, end in zip(offsets, [*offsets[1:], len(positions)], strict=True):
                rows = functools.partial(self._rows, picture, offset)
                request.input_embeddings.append(
                    EmbeddingRange(int(positions[offset]), end - offset, rows)
                )
            block = positions[0] // self._block_size  # later blocks' hashes cover this one's
            contents += [b""] * (block + 1 - len(contents))
            contents[block] += picture.digest + self._settings

    def on_cache_reset(self) -> None:
        self._features.clear()

    def _tokens_for(self, picture: Picture) -> np.ndarray:
        """They depend on its size alone."""
        if (tokens := self._tokens_by_size.get(picture.size)) is None:
            tokens = self._process(picture)["input_ids"][0].int().numpy()
            count, rows = (tokens == self._model.image_token).sum(), self._model.rows_a_tile
            if not count or count % rows:
                raise ValueError(
                    f"the processor gives an image {count} tokens, and the model sees {rows} in a "
                    "tile; check that processor_config.json belongs to this checkpoint"
                )
            if len(self._tokens_by_size) >= _KEPT_SIZES:
                self._tokens_by_size.clear()
            self._tokens_by_size[picture.size] = tokens
        return tokens

    def _rows(self, picture: Picture, offset: int, begin: int, end: int) -> Tensor:
        """The last image stays whatever the budget, for the chunk that goes on in it."""
        features, like = self._features, self._model.lm_head.weight
        if picture.digest not in features:
            inputs = {
                name: x.to(like.device, like.dtype if x.is_floating_point() else None)
                for name, x in self._process(picture).items()
                if name.startswith("pixel_")
            }
            features[picture.digest] = self._model.see(inputs)
            held = sum(x.nbytes for x in features.values())
            while held > self._cache_bytes and len(features) > 1:
                held -= features.popitem(last=False)[1].nbytes
        features.move_to_end(picture.digest)
        return features[picture.digest][offset + begin : offset + end]


def _process(reader: ImageReader, processor: Any, options: dict[str, Any], picture: Picture) -> Any:
    try:
        with torch.device("cpu"):
            return processor(
                images=[reader.pixels(picture)], text=processor.image_token,
                add_special_tokens=False, return_tensors="pt", **options,
            )  # fmt: skip
    except Exception as error:  # whatever it makes of an odd size, or of its own files
        width, height = picture.size
        raise ValueError(
            f"the processor fails on an image of {width} by {height}: {error}"
        ) from error
