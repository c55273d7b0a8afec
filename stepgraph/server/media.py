"""Which images a request may name: data URLs, and only by a flag files and other URLs."""

import asyncio
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx

from stepgraph.config import checks
from stepgraph.server.settings import MAX_BODY_BYTES, ServerSettings

_FETCH_SECONDS = 30


class MediaPolicy:
    def __init__(self, settings: ServerSettings) -> None:
        folder = settings.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        self._domains = {domain.lower() for domain in settings.allowed_media_domains}

    async def resolve(self, images: list[Any]) -> list[str | bytes]:
        """The images in forms that the engine reads without a further check."""
        resolved: list[str | bytes] = []
        bytes_left = MAX_BODY_BYTES
        for image in images:
            scheme = checks.text("an image's url", image).partition(":")[0].lower()
            if scheme == "data" and ":" in image:
                resolved.append(image)
            elif scheme in ("http", "https"):
                resolved.append(await self._fetch(image, bytes_left))
                bytes_left -= len(resolved[-1])
            elif image.startswith("file://"):
                resolved.append(self._local_file(image))
            else:
                checks.refuse("an image's url", "a data:, file:// or http(s):// URL", image)
        return resolved

    def _local_file(self, url: str) -> str:
        if self._folder is None:
            raise ValueError(
                "an image names a file, which needs the server's --allowed-local-media-path; "
                "send a data URL"
            )
        path = os.path.realpath(unquote(url.removeprefix("file://").removeprefix("localhost")))
        if not Path(path).is_relative_to(self._folder):
            raise ValueError("an image's file is outside the server's --allowed-local-media-path")
        return path

    async def _fetch(self, given: str, max_bytes: int) -> bytes:
        try:
            url = httpx.URL(given)
            if url.host not in self._domains:
                raise ValueError(
                    f"an image is at {url.host!r}, which is not in the server's "
                    "--allowed-media-domains; send a data URL"
                )
            async with asyncio.timeout(_FETCH_SECONDS):
                return await _download(url, max_bytes)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, OverflowError) as error:
            raise ValueError(f"an image cannot be fetched from {given[:200]}: {error!r}") from None


async def _download(url: httpx.URL, max_bytes: int) -> bytes:
    """It follows no redirect, which could lead to any host."""
    client = await asyncio.to_thread(httpx.AsyncClient, timeout=None)  # it reads the certificates
    async with client, client.stream("GET", url, headers={"accept-encoding": "identity"}) as reply:
        if reply.status_code != 200:
            raise ValueError(f"an image's host answers with the status {reply.status_code}")
        data = bytearray()
        async for chunk in reply.aiter_raw():
            data += chunk
            if len(data) > max_bytes:
                raise ValueError(f"the image files are over {MAX_BODY_BYTES >> 20} MiB together")
        return bytes(data)
