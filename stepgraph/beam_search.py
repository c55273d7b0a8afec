"""Beam search and its results. Each token is one request a beam, whose prefix is cached."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from stepgraph.config import checks
from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import Logprob, RequestOutput
from stepgraph.runtime.client import EngineClient
from stepgraph.runtime.engine.raw_request import RawRequest, raw_requests
from stepgraph.sampling_params import BeamSearchParams, SamplingParams

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]


@dataclass
class BeamSearchSequence:
    """As in vLLM, `tokens` and `text` begin with the prompt, and `logprobs` after it."""

    tokens: list[int]
    logprobs: list[dict[int, Logprob]]
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    """One prompt's `beam_width` best sequences, the best first."""

    sequences: list[BeamSearchSequence]


def run_beam_search(
    client: EngineClient,
    prompts: Any,
    params: BeamSearchParams,
    lora_request: object,
    use_tqdm: bool,
    concurrency_limit: int | None,
) -> list[BeamSearchOutput]:
    """`LLM.beam_search` describes the arguments."""
    if not isinstance(params, BeamSearchParams):
        checks.refuse("params", "a BeamSearchParams", params)
    params = BeamSearchParams(**vars(params))  # fields may have changed since they were checked
    raws = raw_requests(
        prompts, _step_params(client, params), params_name="params", lora=lora_request
    )
    limit = len(raws)
    if concurrency_limit is not None:
        limit = checks.integer("concurrency_limit", concurrency_limit, 1)
    searches = [_Search(client, raw, params) for raw in raws]
    # A bad prompt is refused before any search starts.
    client.executor.end_call(client.executor.prepare(raws))

    unfinished = searches
    with tqdm(total=len(raws), desc="Beam search", unit="prompt", disable=not use_tqdm) as bar:
        while running := unfinished[:limit]:
            requests = [request for search in running for request in search.requests]
            outputs = iter(client.run(client.executor.prepare(requests), use_tqdm=False))
            for search in running:
                search.advance([next(outputs) for _ in search.requests])
                if not search.requests:
                    bar.update()
            unfinished = [search for search in unfinished if search.requests]
    return [search.output() for search in searches]


def _step_params(client: EngineClient, params: BeamSearchParams) -> SamplingParams:
    config = client.config
    if not client.executor.info.generates:
        raise ValueError("a pooling engine cannot generate; call embed, classify, score or encode")
    if config.logprobs_mode.endswith("logits"):
        raise ValueError(
            f"beam search needs logprobs, and logprobs_mode is {config.logprobs_mode!r}"
        )
    num_candidates = 2 * params.beam_width  # so that enough go on when some end with EOS
    if 0 <= config.max_logprobs < num_candidates:
        raise ValueError(f"beam_width={params.beam_width} needs LLM(max_logprobs={num_candidates})")
    return SamplingParams(
        max_tokens=1, logprobs=num_candidates, temperature=params.temperature, ignore_eos=True
    )


class _Search:
    """Owns one prompt's beams."""

    def __init__(self, client: EngineClient, raw: RawRequest, params: BeamSearchParams) -> None:
        fields = raw.prompt if isinstance(raw.prompt, Mapping) else {}
        for key in ("multi_modal_data", "prompt_embeds", "encoder_prompt"):
            if fields.get(key) is not None:
                raise ValueError(f"beam search takes text or token ids, and a prompt has {key!r}")
        self.requests = [raw]
        """One for each beam that goes on. The search has ended when there is none."""
        info = client.executor.info
        self._raw = raw
        self._params = params
        self._cache_salt = fields.get("cache_salt")
        self._tokenizer = client.executor.tokenizer()
        self._eos_ids = frozenset() if params.ignore_eos else info.eos_ids
        self._max_length = info.max_model_len
        self._beams: list[BeamSearchSequence] = []
        self._ended: list[BeamSearchSequence] = []

    def advance(self, outputs: list[RequestOutput]) -> None:
        """Extend the beams by one token, given the outputs of `requests`."""
        if not self._beams:
            prompt = outputs[0].prompt_token_ids
            self._beams = [BeamSearchSequence(prompt, [], self._raw.lora)]
            self._max_length = min(self._max_length, len(prompt) + self._params.max_tokens)
        width = self._params.beam_width
        candidates: list[BeamSearchSequence] = []
        for beam, output in zip(self._beams, outputs, strict=True):
            candidates += _extend(beam, output)
        going_on = []
        for candidate in candidates:
            if candidate.tokens[-1] in self._eos_ids:
                candidate.finish_reason = "stop"
                self._ended.append(candidate)
            else:
                going_on.append(candidate)
        self._beams = heapq.nlargest(width, going_on, key=self._score)
        if self._beams and len(self._beams[0].tokens) == self._max_length:
            for beam in self._beams:
                beam.finish_reason = "length"
            self._ended += self._beams
            self._beams = []
        self._ended = heapq.nlargest(width, self._ended, key=self._score)

        self.requests = []
        if self._may_improve():
            for beam in self._beams:
                next_prompt = {"prompt_token_ids": beam.tokens, "cache_salt": self._cache_salt}
                self.requests.append(self._raw._replace(prompt=next_prompt))

    def output(self) -> BeamSearchOutput:
        if self._tokenizer:
            for sequence in self._ended:
                tokens = sequence.tokens
                if sequence.finish_reason == "stop" and not self._params.include_stop_str_in_output:
                    tokens = tokens[:-1]
                sequence.text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return BeamSearchOutput(self._ended)

    def _score(self, sequence: BeamSearchSequence) -> float:
        length = len(sequence.tokens) - (sequence.finish_reason == "stop")
        return sequence.cum_logprob / length**self._params.length_penalty

    def _may_improve(self) -> bool:
        """A logprob only falls as tokens are added, which bounds the best beam's final score."""
        if not self._beams or len(self._ended) < self._params.beam_width:
            return bool(self._beams)
        best = self._beams[0]
        at_max_length = best.cum_logprob / self._max_length**self._params.length_penalty
        return max(self._score(best), at_max_length) > self._score(self._ended[-1])


def _extend(beam: BeamSearchSequence, output: RequestOutput) -> Iterator[BeamSearchSequence]:
    """The beam followed by each of its most likely tokens."""
    (completion,) = output.outputs
    if completion.finish_reason == "error" or not completion.logprobs:
        raise RuntimeError(f"a beam has failed: {completion.stop_reason}")
    position = completion.logprobs[0]
    logprobs = [*beam.logprobs, position]
    for token in completion.logprobs.token_ids[0, 1:].tolist():  # column 0 was sampled
        cum_logprob = beam.cum_logprob + position[token].logprob
        yield BeamSearchSequence([*beam.tokens, token], logprobs, beam.lora_request, cum_logprob)
