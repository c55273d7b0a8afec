"""Copying a request with images, so that a thread can decode them while its caller goes on."""

import copy
from collections.abc import Mapping
from typing import Any

from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.multimodal.images.reader import copy_source
from stepgraph.sampling_params import SamplingParams


def snapshot_with_images(raw: RawRequest) -> RawRequest | None:
    """A copy that later changes to its objects and files do not reach, with the files undecoded.

    None if it has no images, or has a fault elsewhere. Preparing `raw` itself then names that.
    A bad image is a `ValueError`: Pillow reports a broken file only once, and then gives its part.
    """
    prompt = raw.prompt
    if not (isinstance(prompt, Mapping) and isinstance(raw.params, SamplingParams)):
        return None
    media = prompt.get("multi_modal_data")
    if not isinstance(media, Mapping) or media.keys() != {"image"} or media["image"] is None:
        return None
    sources = media["image"] if isinstance(media["image"], list) else [media["image"]]
    try:
        fields = {name: _copy(x) for name, x in prompt.items() if name != "multi_modal_data"}
        params = raw.params.snapshot()
    except Exception:  # a user's object can fail to be copied in any way
        return None
    images = [copy_source(source) for source in sources]
    return raw._replace(prompt=fields | {"multi_modal_data": {"image": images}}, params=params)


def _copy(value: Any) -> Any:
    """Lists and arrays of ids have a faster way than `deepcopy`."""
    is_flat = hasattr(value, "copy") and not isinstance(value, dict)
    return value.copy() if is_flat else copy.deepcopy(value)
