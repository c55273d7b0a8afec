"""How the server ends, and what many requests leave behind."""

import asyncio
import contextlib
import json
import random

import httpx
import psutil
import pytest

from tests.server.servers import GREEDY, PROMPT, QUESTION, serving, wait_until

pytestmark = pytest.mark.slow


def events_around(server, act):
    """A long stream's events. `act` runs once the first has come."""
    body = {"prompt": [PROMPT] * 24, **GREEDY, "max_tokens": 200, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        act()
        *events, last = lines
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in events]


@pytest.mark.parametrize(("timeout", "reason"), [(100, "length"), (0, "abort")])
def test_sigterm_finishes_requests_within_the_timeout(tiny, timeout, reason):
    with serving(tiny, "--shutdown-timeout", timeout) as server:
        front = psutil.Process(server.process.pid)
        processes = [front, *front.children()]  # as a service manager signals them
        events = events_around(server, lambda: [process.terminate() for process in processes])
        reasons = [x for event in events if (x := event["choices"][0]["finish_reason"])]
        assert len(reasons) == 24 and reasons[-1] == reason
        assert server.process.wait(30) == 0
        assert not any(process.is_running() for process in processes)


def test_the_server_exits_when_its_engine_dies(tiny):
    with serving(tiny) as server:
        (engine,) = psutil.Process(server.process.pid).children()
        error = events_around(server, engine.kill)[-1]["error"]
        assert error["code"] == 503 and "Killed" in error["message"]
        with contextlib.suppress(httpx.TransportError):
            assert server.http.get("/health").status_code == 503
        assert server.process.wait(30) == 1 and "Killed" in server.log.read_text()


def test_a_client_that_does_not_read_holds_up_nobody(tiny):
    body = {"prompt": [PROMPT] * 64, **GREEDY, "max_tokens": 200, "logprobs": 20, "stream": True}
    with (
        serving(tiny, "--max-num-seqs", 64) as server,
        server.http.stream("POST", "/v1/completions", json=body) as stalled,
    ):
        wait_until(lambda: server.metric("generation_tokens_total") == 64 * 200, 200)
        assert server.post("/v1/completions", prompt=PROMPT, **GREEDY)["choices"]
        events = [json.loads(x[6:]) for x in stalled.iter_lines() if x.startswith("data: {")]
    sizes = [len(event["choices"][0]["logprobs"]["tokens"]) for event in events]
    assert sum(sizes) == 64 * 200 and max(sizes) > 10  # tokens gathered while it was behind


async def visit(url, chance):
    """One request, whose client may leave at any point."""
    is_chat = chance.random() < 0.5
    body = {"messages": QUESTION} if is_chat else {"prompt": chance.choices(range(2, 400), k=40)}
    body |= {"max_tokens": chance.randint(1, 6), "n": chance.choice([1, 1, 2])}
    text = json.dumps(body | {"stream": chance.random() < 0.7})
    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    head = f"POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(text)}\r\n\r\n"
    leaves = chance.choice(["never", "in its body", "at once", "soon", "after the first bytes"])
    delay = chance.uniform(0, 0.05)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write((head + text)[: -5 if leaves == "in its body" else None].encode())
    if leaves == "never":
        assert (await reader.read()).startswith(b"HTTP/1.1 200")
    elif leaves == "soon":
        await asyncio.sleep(delay)
    elif leaves == "after the first bytes":
        await reader.read(1)
    writer.close()


def test_20000_requests_with_disconnects_leave_memory_flat_and_every_block_free(tiny):
    chance = random.Random(0)

    async def crowd(url, count):
        async def client():
            for _ in range(count // 50):
                await visit(url, chance)

        await asyncio.gather(*(client() for _ in range(50)))

    flags = ["--max-num-seqs", 64, "--max-queued-seqs", 1000, "--disable-uvicorn-access-log"]
    with serving(tiny, *flags) as server:
        front = psutil.Process(server.process.pid)
        sizes = []
        for count in (8000, 12000):  # the allocator reaches its peak within the first
            asyncio.run(crowd(httpx.URL(server.url), count))
            wait_until(server.is_idle)
            sizes.append([x.memory_info().rss >> 20 for x in (front, *front.children())])
        print("MiB of the front and the engine:", sizes)
        assert all(after - before < 16 for before, after in zip(*sizes, strict=True)), sizes
        assert front.num_fds() < 50
        whole_queue = server.post("/v1/completions", prompt=["a"] * 1000, max_tokens=1)
        assert len(whole_queue["choices"]) == 1000
