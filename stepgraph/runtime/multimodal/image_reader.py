"""From an image in any usual form to upright RGB."""

import contextlib
import hashlib
import io
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stepgraph.config import checks
from stepgraph.runtime.multimodal.sources import encoded, is_encoded, optional

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Some of Pillow's other readers start programs."""


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes
    size: tuple[int, int]
    content: Any
    """A file's bytes, which are far smaller than its pixels, or else an image of our own."""


class ImageReader:
    """While a picture is in use, reading the same again gives the same object."""

    def __init__(self) -> None:
        self.pillow = optional("PIL.Image", "images", "a model that takes images")
        self._operations = optional("PIL.ImageOps", "images", "a model that takes images")
        self._pictures = weakref.WeakValueDictionary[bytes, Picture]()

    def read(self, given: Any) -> Picture:
        if not is_encoded(given):
            with _blaming("the image"):
                image = self._upright_rgb(self._as_image(given))
            digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
            return self._pictures.setdefault(digest, Picture(digest, image.size, image))
        data, name = encoded(given)
        digest = hashlib.sha256(b"file" + data).digest()
        if (picture := self._pictures.get(digest)) is None:
            with _blaming(name):
                picture = self._pictures[digest] = Picture(digest, self._decoded(data).size, data)
        return picture

    def pixels(self, picture: Picture) -> Any:
        is_file = isinstance(picture.content, bytes)
        return self._decoded(picture.content) if is_file else picture.content

    def _decoded(self, data: bytes) -> Any:
        self.pillow.init()
        formats = [name for name in _FORMATS if name in self.pillow.OPEN]
        try:
            return self._upright_rgb(self.pillow.open(io.BytesIO(data), formats=formats))
        except self.pillow.UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(formats)}") from None
        except self.pillow.DecompressionBombError:
            raise ValueError(f"it has far more pixels than the limit of {MAX_PIXELS:,}") from None

    def _as_image(self, given: Any) -> Any:
        if isinstance(given, self.pillow.Image):
            return given
        array = given.numpy(force=True) if isinstance(given, torch.Tensor) else given
        if not isinstance(array, np.ndarray):
            checks.refuse("it", "a Pillow image, an array, a path, bytes or a data URL", given)
        if array.ndim == 3 and array.shape[2] > 4:
            array = array.transpose(1, 2, 0)
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] > (4,) or array.ndim > 3:
            found = f"{array.dtype} {list(given.shape)}"
            raise ValueError(f"an array must be uint8 with 1 to 4 channels, not {found}")
        _check_size(*array.shape[1::-1])
        return self.pillow.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)

    def _upright_rgb(self, image: Any) -> Any:
        """A new image. What is transparent shows white."""
        _check_size(*image.size)
        image = self._operations.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it
            image = self.pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError(f"the range of mode {image.mode} is unknown; convert it to 8 bits")
        if image.has_transparency_data:
            white = self.pillow.new("RGBA", image.size, "white")
            image = self.pillow.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width} by {height} pixels; it may have 1 to {MAX_PIXELS:,}")


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many kinds on a broken file
        raise ValueError(f"cannot use {name}: {error}") from None
