"""The requests of `stepgraph bench`. Each call gives some that no cache has seen."""

import itertools
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stepgraph.benchmarks.jobs import BenchmarkRequest
from stepgraph.benchmarks.prompts import RandomPrompts, new_salt, salted

# vLLM's limits for ShareGPT, so that both engines time the same kind of conversation.
_MIN_LEN = 4
_MAX_PROMPT_LEN = 1024
_MAX_TOTAL_LEN = 2048


class PromptSource(NamedTuple):
    prompts: RandomPrompts
    get_tokenizer: Callable[[], Any]


class Dataset(Protocol):
    def sample(
        self, source: PromptSource, num_requests: int, rng: random.Random
    ) -> list[BenchmarkRequest]: ...


@dataclass(frozen=True)
class RandomDataset:
    """Random tokens after a common prefix. A length is uniform within its ratio of the mean."""

    input_len: int = 1024
    output_len: int = 128
    prefix_len: int = 0
    range_ratio: tuple[float, float] = (0.0, 0.0)
    """Of the input and of the output."""

    def sample(
        self, source: PromptSource, num_requests: int, rng: random.Random
    ) -> list[BenchmarkRequest]:
        input_ratio, output_ratio = self.range_ratio
        lengths = [
            self.prefix_len + _length_near(self.input_len, input_ratio, rng)
            for _ in range(num_requests)
        ]
        prompts = source.prompts.batch(lengths, self.prefix_len)
        return [
            BenchmarkRequest(prompt, length, _length_near(self.output_len, output_ratio, rng))
            for prompt, length in zip(prompts, lengths, strict=True)
        ]


@dataclass(frozen=True)
class PrefixRepetitionDataset:
    """Random prompts that take one of several prefixes in turn, and are then shuffled."""

    prefix_len: int = 256
    suffix_len: int = 256
    num_prefixes: int = 10
    output_len: int = 128

    def sample(
        self, source: PromptSource, num_requests: int, rng: random.Random
    ) -> list[BenchmarkRequest]:
        prefixes = [source.prompts.tokens(self.prefix_len) for _ in range(self.num_prefixes)]
        prompt_len = self.prefix_len + self.suffix_len
        salt = new_salt()
        requests = []
        for prefix in itertools.islice(itertools.cycle(prefixes), num_requests):
            prompt = source.prompts.continuing(prefix, self.suffix_len, salt)
            requests.append(BenchmarkRequest(prompt, prompt_len, self.output_len))
        rng.shuffle(requests)
        return requests


class ShareGPTDataset:
    """A conversation's first turn is the prompt, and its second gives the output's length."""

    def __init__(
        self, path: str, output_len: int | None = None, no_oversample: bool = False
    ) -> None:
        self._path = path
        self._output_len = output_len
        self._oversamples = not no_oversample
        self._turns = _read_first_turns(path)

    def sample(
        self, source: PromptSource, num_requests: int, rng: random.Random
    ) -> list[BenchmarkRequest]:
        tokenizer = source.get_tokenizer()
        shuffled = rng.sample(self._turns, len(self._turns))
        candidates = (self._request(tokenizer, *turns) for turns in shuffled)
        distinct = list(itertools.islice(filter(None, candidates), num_requests))
        if not distinct:
            raise ValueError(
                f"{self._path} has no conversation with {_MIN_LEN} to {_MAX_PROMPT_LEN} tokens of "
                f"prompt, an answer, and at most {_MAX_TOTAL_LEN} tokens in all"
            )
        requests: list[BenchmarkRequest] = []
        while len(requests) < (num_requests if self._oversamples else len(distinct)):
            salt = new_salt()  # so that a repeated prompt is prefilled again
            requests += [x._replace(prompt=salted(x.prompt, salt)) for x in distinct]
        return requests[:num_requests]

    def _request(self, tokenizer: Any, prompt: str, answer: str) -> BenchmarkRequest | None:
        prompt_len = len(tokenizer.encode(prompt))
        output_len = self._output_len or len(tokenizer.encode(answer))
        if not _MIN_LEN <= prompt_len <= min(_MAX_PROMPT_LEN, _MAX_TOTAL_LEN - output_len):
            return None
        if self._output_len is None and output_len < _MIN_LEN:
            return None
        return BenchmarkRequest(prompt, prompt_len, output_len)


def _length_near(mean: int, ratio: float, rng: random.Random) -> int:
    return rng.randint(max(1, math.floor(mean * (1 - ratio))), math.ceil(mean * (1 + ratio)))


def _read_first_turns(path: str) -> list[tuple[str, str]]:
    try:
        entries = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(entries, list):
        raise ValueError(f"{path} is not in ShareGPT's format: it must be a JSON array")
    pairs = []
    for index, entry in enumerate(entries):
        try:
            texts = [turn["value"] for turn in entry["conversations"][:2]]
        except (KeyError, TypeError):
            texts = [None]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(
                f'entry {index} of {path} must have "conversations": [{{"value": TEXT}}, ...]'
            )
        if entry.get("image") or entry.get("video"):
            raise ValueError(f"entry {index} of {path} has an image or a video; only text is timed")
        if len(texts) == 2:
            pairs.append((texts[0], texts[1]))
    return pairs
