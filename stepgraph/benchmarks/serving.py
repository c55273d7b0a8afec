"""The speed and latencies of a server, for `stepgraph bench serve`."""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stepgraph.benchmarks.datasets import Dataset, PromptSource
from stepgraph.benchmarks.jobs import BenchmarkRequest
from stepgraph.benchmarks.load_generator import Exchange, LoadGenerator

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99}
_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per later token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}


class _Answer(NamedTuple):
    arrivals: np.ndarray
    """Of the events with tokens, in seconds after the request was sent."""
    num_prompt_tokens: int
    num_output_tokens: int


@dataclass(frozen=True)
class ServingCase:
    dataset: Dataset
    source: PromptSource
    is_chat: bool
    fields: dict[str, Any]
    """Those that every request has."""
    seed: int

    def run(self, load: LoadGenerator, num_prompts: int) -> dict[str, Any]:
        """The keys are those of vLLM's results."""
        requests = self.dataset.sample(self.source, num_prompts, random.Random(self.seed))
        exchanges = load.run([self._body(request) for request in requests], self.seed)
        if errors := [exchange.error for exchange in exchanges if exchange.error]:
            raise ValueError(
                f"{len(errors)} of {len(requests)} requests failed, one with {errors[0]}"
            )
        answers = [_read(x, y.output_len) for x, y in zip(exchanges, requests, strict=True)]
        duration = max(x.reads[-1][0] for x in exchanges) - min(x.start for x in exchanges)
        return _summarize(answers, duration)

    def _body(self, request: BenchmarkRequest) -> bytes:
        prompt = request.prompt.get("prompt") or request.prompt["prompt_token_ids"]
        body: dict[str, Any] = {"prompt": prompt}
        if self.is_chat:
            text = prompt if isinstance(prompt, str) else self.source.get_tokenizer().decode(prompt)
            body = {"messages": [{"role": "user", "content": text}]}
        body |= {
            "max_tokens": request.output_len,
            "ignore_eos": True,
            "cache_salt": request.prompt["cache_salt"],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return json.dumps(body | self.fields).encode()


def describe(results: dict[str, Any]) -> str:
    lines = [
        f"Requests: {results['completed']} in {results['duration']:.2f} s",
        f"Throughput: {results['request_throughput']:.2f} requests/s, "
        f"{results['total_token_throughput']:.2f} total tokens/s, "
        f"{results['output_throughput']:.2f} output tokens/s",
        f"Tokens in an event: {results['tokens_per_event']:.2f}",
    ]
    for name, title in _LATENCIES.items():
        if f"mean_{name}_ms" in results:
            figures = [f"{x} {results[f'{x}_{name}_ms']:.2f}" for x in ("mean", *_PERCENTILES)]
            lines.append(f"{title} (ms): {', '.join(figures)}")
    return "\n".join(lines)


def _read(exchange: Exchange, output_len: int) -> _Answer:
    arrivals = []
    usage = None
    for arrival, event in _events(exchange):
        if "error" in event:
            raise ValueError(f"a request failed: {event['error']}")
        usage = event.get("usage") or usage
        if any(map(_has_tokens, event.get("choices", ()))):
            arrivals.append(arrival - exchange.start)
    if not usage or not arrivals:
        raise ValueError("the server's answer is no stream of tokens that ends with their usage")
    if (count := usage["completion_tokens"]) < output_len:
        raise ValueError(
            f"a request ended after {count} of {output_len} tokens, so its time is not valid"
        )
    return _Answer(np.array(arrivals), usage["prompt_tokens"], count)


def _events(exchange: Exchange) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each with the time at which its last byte came."""
    rest = b""
    for arrival, data in exchange.reads:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield arrival, json.loads(line[5:])


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A chat opens with an event that only names the role."""
    delta = choice.get("delta", {})
    return "role" not in delta or bool(delta.get("content") or choice.get("finish_reason"))


def _summarize(answers: Sequence[_Answer], duration: float) -> dict[str, Any]:
    num_input = sum(answer.num_prompt_tokens for answer in answers)
    num_output = sum(answer.num_output_tokens for answer in answers)
    results = {
        "duration": duration,
        "completed": len(answers),
        "total_input_tokens": num_input,
        "total_output_tokens": num_output,
        "request_throughput": len(answers) / duration,
        "output_throughput": num_output / duration,
        "total_token_throughput": (num_input + num_output) / duration,
        "tokens_per_event": num_output / sum(len(answer.arrivals) for answer in answers),
    }
    seconds: dict[str, Any] = {
        "ttft": [x.arrivals[0] for x in answers],
        "tpot": [
            np.ptp(x.arrivals) / (x.num_output_tokens - 1)
            for x in answers
            if x.num_output_tokens > 1
        ],
        "itl": np.concatenate([np.diff(x.arrivals) for x in answers]),
        "e2el": [x.arrivals[-1] for x in answers],
    }
    for name, values in seconds.items():
        if len(values):
            results[f"mean_{name}_ms"] = 1000 * float(np.mean(values))
            for label, percent in _PERCENTILES.items():
                results[f"{label}_{name}_ms"] = 1000 * float(np.percentile(values, percent))
    return results
