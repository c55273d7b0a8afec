"""Sending streamed requests to any server of OpenAI's API, and noting when their bytes arrive."""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import aiohttp
import uvloop

_SILENCE_SECONDS = 600


@dataclass
class Exchange:
    """One request and its answer. It is parsed after the run, so that the client stays fast."""

    start: float
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class LoadGenerator:
    url: str
    api_key: str | None = field(repr=False)
    max_concurrency: int | None
    request_rate: float
    """Of a Poisson process, in requests a second. It may be infinite."""

    def run(self, bodies: Sequence[bytes], seed: int) -> list[Exchange]:
        return uvloop.run(self._run(bodies, random.Random(seed)))

    async def _run(self, bodies: Sequence[bytes], rng: random.Random) -> list[Exchange]:
        headers = {"content-type": "application/json"}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        slots = asyncio.Semaphore(self.max_concurrency or len(bodies))

        async def send(body: bytes) -> Exchange:
            async with slots:
                return await self._exchange(session, body)

        async with aiohttp.ClientSession(
            headers=headers,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=_SILENCE_SECONDS),
        ) as session:
            tasks = []
            due = time.perf_counter()
            for body in bodies:
                if (wait := due - time.perf_counter()) > 0:
                    await asyncio.sleep(wait)
                tasks.append(asyncio.create_task(send(body)))
                due += rng.expovariate(self.request_rate)
            return await asyncio.gather(*tasks)

    async def _exchange(self, session: aiohttp.ClientSession, body: bytes) -> Exchange:
        exchange = Exchange(time.perf_counter())
        try:
            async with session.post(self.url, data=body) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    exchange.error = f"status {response.status}: {text[:500]}"
                    return exchange
                async for data in response.content.iter_any():
                    exchange.reads.append((time.perf_counter(), data))
        except (aiohttp.ClientError, TimeoutError) as error:
            exchange.error = f"{type(error).__name__}: {error}"
        return exchange
