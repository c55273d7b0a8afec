"""Converting a Pillow image, an array or an image file to upright RGB."""

import contextlib
import hashlib
import io
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stepgraph.config import checks
from stepgraph.runtime.multimodal.sources import import_optional, is_encoded, read_encoded

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Some of Pillow's other readers start programs."""


@dataclass(frozen=True, eq=False)
class ImageItem:
    """One validated image of a prompt. `digest` is its hash, and `size` is (width, height)."""

    digest: bytes
    size: tuple[int, int]
    content: Any
    """A file's bytes, which are far smaller than its pixels, or else a copy of the image."""


class EncodedImage(NamedTuple):
    """A file that has been read."""

    data: bytes
    name: str  # for errors


def import_pillow(module: str) -> Any:
    return import_optional(f"PIL.{module}", "images", "a model that takes images")


class ImageReader:
    """Validates and decodes images. Equal images share one `ImageItem` while it is in use.

    Any thread may call it.
    """

    def __init__(self) -> None:
        self.pillow = import_pillow("Image")
        self.pillow.init()
        self._image_ops = import_pillow("ImageOps")
        self._items = weakref.WeakValueDictionary[bytes, ImageItem]()

    def read(self, source: Any) -> ImageItem:
        if is_encoded(source):
            source = EncodedImage(*read_encoded(source))
        if not isinstance(source, EncodedImage):
            with _errors_naming("the image"):
                image = self._upright_rgb(self._as_image(source), in_place=False)
                digest = _digest(repr(image.size).encode(), image.tobytes())
            return self._items.setdefault(digest, ImageItem(digest, image.size, image))
        data, name = source
        digest = _digest(b"file", data)
        item = self._items.get(digest)
        if item is None:
            with _errors_naming(name):
                item = ImageItem(digest, self._decode_file(data).size, data)
            self._items[digest] = item
        return item

    def pixels(self, item: ImageItem) -> Any:
        """The image as a Pillow image in RGB."""
        if isinstance(item.content, bytes):
            return self._decode_file(item.content)
        return item.content

    def _decode_file(self, data: bytes) -> Any:
        if not data:
            raise ValueError("it is empty")
        formats = [name for name in _FORMATS if name in self.pillow.OPEN]
        try:
            opened = self.pillow.open(io.BytesIO(data), formats=formats)
            return self._upright_rgb(opened, in_place=True)
        except self.pillow.UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(formats)}") from None
        except self.pillow.DecompressionBombError:
            raise ValueError(f"it has far more pixels than the limit of {MAX_PIXELS:,}") from None

    def _as_image(self, source: Any) -> Any:
        if isinstance(source, self.pillow.Image):
            return source
        array = source.numpy(force=True) if isinstance(source, torch.Tensor) else source
        if not isinstance(array, np.ndarray):
            checks.refuse("it", "a Pillow image, an array, a path, bytes or a data URL", source)
        if array.ndim == 3 and array.shape[2] > 4:
            array = array.transpose(1, 2, 0)  # it has channels first
        has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)
        if array.dtype != np.uint8 or not has_image_shape:
            found = f"{array.dtype} {list(source.shape)}"
            raise ValueError(f"an array must be uint8 with 1 to 4 channels, not {found}")
        _check_size(width=array.shape[1], height=array.shape[0])
        if array.shape[2:] == (1,):
            array = array[..., 0]
        return self.pillow.fromarray(array)

    def _upright_rgb(self, image: Any, in_place: bool) -> Any:
        """Decoded to RGB, and rotated by its EXIF orientation. Transparent pixels become white."""
        _check_size(*image.size)
        image.load()
        image = self._image_ops.exif_transpose(image, in_place=in_place) or image
        if image.mode.startswith("I;16"):  # converting would clip it
            image = self.pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError(f"the range of mode {image.mode} is unknown; convert it to 8 bits")
        if image.has_transparency_data:
            white = self.pillow.new("RGBA", image.size, "white")
            image = self.pillow.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def copy_source(source: Any) -> Any:
    """What `ImageReader.read` takes, out of its caller's reach. A file is read, but not decoded."""
    if is_encoded(source):
        return EncodedImage(*read_encoded(source))
    with _errors_naming("the image"):
        if isinstance(source, import_pillow("Image").Image):
            _check_size(*source.size)
            return source.copy()
        if isinstance(source, torch.Tensor):
            return source.detach().clone()
        return source.copy() if isinstance(source, np.ndarray) else source


def _digest(header: bytes, data: bytes) -> bytes:
    """In two parts, since joining them would copy the data with the GIL held."""
    digest = hashlib.sha256(header)
    digest.update(data)
    return digest.digest()


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(f"it has {width} by {height} pixels; it may have 1 to {MAX_PIXELS:,}")


@contextlib.contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many types on a broken file
        raise ValueError(f"cannot use {name}: {str(error) or type(error).__name__}") from None
