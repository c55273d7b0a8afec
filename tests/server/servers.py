"""`stepgraph serve` in a process of its own, on a free port of loopback."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.engines import ROOT

SMALL = "--max-model-len 256 --max-num-seqs 8 --dtype float32 -cc 0 --served-model-name tiny"
PROMPT = "The tide went out"
QUESTION = [{"role": "user", "content": "When is high water?"}]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


class Server:
    def __init__(self, process, log, key):
        self.process = process
        self.log = log
        self.key = key
        wait_until(lambda: "Serving " in log.read_text() or process.poll() is not None, 400)
        assert process.poll() is None, log.read_text()
        self.url = re.search(r"Serving .* at (\S+)", log.read_text())[1]
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=120)

    @property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
        return error

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name):
        return sum(sample.value for sample in self.samples() if sample.name == f"vllm:{name}")

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, gauges))


@contextlib.contextmanager
def serving(model, *flags, key=None):
    flags = [*SMALL.split(), "--port", "0", *map(str, flags), *(["--api-key", key] if key else [])]
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "stepgraph", "serve", str(model), *flags]
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=log)
        try:
            server = Server(process, Path(log.name), key)
            with server.http:
                yield server
            assert "Traceback" not in server.log.read_text(), server.log.read_text()[-6000:]
        finally:
            process.kill()
            process.wait()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
