"""From a streamed request's deltas to its outputs. The reader does this, not the step loop."""

import time
from typing import Any

import numpy as np

from stepgraph.lora.request import LoRARequest
from stepgraph.outputs import CompletionOutput, Logprobs, RequestMetrics, RequestOutput
from stepgraph.runtime.generation.outputs import ContextualDecoder
from stepgraph.runtime.request import PrefillResult, SequenceDelta, SequenceEnd
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import RequestOutputKind, SamplingParams


class OutputCollector:
    """Owns what a request has generated so far, and how much of it the reader has taken.

    Deltas that arrive between two calls of `take` become one output, so a slow reader costs only
    the request's own tokens.
    """

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        prompt_token_ids: np.ndarray,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        lora: LoRARequest | None = None,
    ) -> None:
        self.is_finished = False
        self._request_id = request_id
        self._prompt = prompt
        self._prompt_array = prompt_token_ids
        self._prompt_token_ids: list[int] = prompt_token_ids.tolist()
        self._kind = params.output_kind
        self._tokenizer = tokenizer if params.detokenize else None
        self._lora = lora
        self._completions = [
            _Completion(index, prompt_token_ids, params, self._tokenizer)
            for index in range(params.n)
        ]
        self._changed: set[int] = set()
        self._unended = set(range(params.n))
        self._prefill: PrefillResult | None = None
        self._prompt_logprobs: Logprobs | None = None

    def add(self, delta: SequenceDelta) -> None:
        if delta.end:
            self._unended.discard(delta.sequence_index)
            if not self._unended:  # left to `finish`, whose output would otherwise be empty
                return
        self._completions[delta.sequence_index].add(
            delta.start, delta.token_ids, delta.logprobs, delta.end
        )
        self._changed.add(delta.sequence_index)
        if delta.prefill and self._prefill is None:
            self._set_prefill(delta.prefill)

    def finish(self, output: RequestOutput) -> None:
        """`output` is the engine's, whose logprobs have no text."""
        for ours, final in zip(self._completions, output.outputs, strict=True):
            if ours.end is None:
                self._changed.add(final.index)
            entries = None if final.logprobs is None else final.logprobs.entries
            end = SequenceEnd(final.text, final.finish_reason or "", final.stop_reason)
            ours.add(0, final.token_ids, entries, end)
        assert output.metrics
        entries = None if output.prompt_logprobs is None else output.prompt_logprobs.entries
        prefill = PrefillResult(entries, output.num_cached_tokens, output.metrics)
        if self._prefill is None or self._kind is not RequestOutputKind.DELTA:
            self._set_prefill(prefill)
        self._prefill = prefill
        self.is_finished = True

    def abort(self) -> None:
        """End with the tokens that have arrived."""
        for index, completion in enumerate(self._completions):
            if completion.end is None:
                completion.abort()
                self._changed.add(index)
        self._prefill = self._prefill or PrefillResult(None, 0, RequestMetrics(time.time()))
        metrics = self._prefill.metrics
        metrics.finished_time = time.time()
        metrics.num_generation_tokens = sum(len(x.token_ids) for x in self._completions)
        self.is_finished = True

    @property
    def has_output(self) -> bool:
        if self.is_finished:
            return True
        # The first output has the prompt's logprobs, which come with the first sequence.
        is_ready = self._prefill is not None and self._kind is not RequestOutputKind.FINAL_ONLY
        return is_ready and bool(self._changed)

    def take(self) -> RequestOutput:
        """The next output, once there is one."""
        assert self._prefill, "it has no output yet"
        prompt_logprobs = self._prompt_logprobs
        if self._kind is RequestOutputKind.DELTA:
            outputs = [self._completions[index].take_new() for index in sorted(self._changed)]
            self._prompt_logprobs = None
        else:
            outputs = [completion.whole() for completion in self._completions]
        self._changed.clear()
        return RequestOutput(
            request_id=self._request_id,
            prompt=self._prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self.is_finished,
            num_cached_tokens=self._prefill.num_cached_tokens,
            metrics=self._prefill.metrics,
            lora_request=self._lora,
        )

    def _set_prefill(self, prefill: PrefillResult) -> None:
        self._prefill = prefill
        if prefill.prompt_logprobs is not None:
            tokenizer = self._tokenizer
            decode = ContextualDecoder(tokenizer, self._prompt_array, 1) if tokenizer else None
            self._prompt_logprobs = Logprobs(prefill.prompt_logprobs, decode, starts_with_none=True)


class _Completion:
    """Owns one sequence's tokens and logprobs, and decodes them when they are asked for."""

    def __init__(
        self, index: int, prompt: np.ndarray, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self.token_ids: list[int] = []
        self.end: SequenceEnd | None = None
        self._index = index
        self._tokenizer = tokenizer
        self._prompt_length = len(prompt)
        self._tokens = prompt  # with room to grow, once it has an output
        self._num_stored = 0  # of `token_ids` in `_tokens`
        self._entries: np.ndarray | None = None  # of the logprobs, with room to grow
        self._num_taken_tokens = 0
        self._num_taken_characters = 0
        self._detokenizer = Detokenizer(tokenizer, params, len(prompt)) if tokenizer else None
        if self._detokenizer:
            # The engine decides. A stop string that it let pass was inside a grammar's value.
            self._detokenizer.may_stop = lambda tokens, cut_off: False

    def add(
        self, start: int, token_ids: list[int], entries: np.ndarray | None, end: SequenceEnd | None
    ) -> None:
        self.token_ids[start:] = token_ids
        if entries is not None:
            so_far = entries[:0] if self._entries is None else self._entries
            self._entries = _written(so_far, start, entries)
        self.end = end

    def abort(self) -> None:
        text = ""
        if self._detokenizer:
            self._detokenizer.close(self._all_tokens(), drop_last=False)
            text = self._detokenizer.text
        self.end = SequenceEnd(text, "abort", None)

    def whole(self) -> CompletionOutput:
        return self._output(first_token=0, first_character=0)

    def take_new(self) -> CompletionOutput:
        output = self._output(self._num_taken_tokens, self._num_taken_characters)
        self._num_taken_tokens += len(output.token_ids)
        self._num_taken_characters += len(output.text)
        return output

    def _output(self, first_token: int, first_character: int) -> CompletionOutput:
        output = CompletionOutput(self._index, "", self.token_ids[first_token:])
        if self.end:
            output.text = self.end.text[first_character:]
            output.finish_reason = self.end.finish_reason
            output.stop_reason = self.end.stop_reason
        elif self._detokenizer and self.token_ids:
            self._detokenizer.extend(self._all_tokens())
            stable_length = self._detokenizer.stable_length()
            output.text = self._detokenizer.text[first_character:stable_length]

        if self._entries is not None:
            entries = self._entries[: len(self.token_ids)]
            decode = None
            if self._tokenizer:
                position = self._prompt_length + first_token
                decode = ContextualDecoder(self._tokenizer, self._all_tokens(), position)
            output.logprobs = Logprobs(entries[first_token:], decode)
            output.cumulative_logprob = float(entries[:, 0, 1].view(np.float32).sum(dtype=float))
        return output

    def _all_tokens(self) -> np.ndarray:
        """The prompt and the output."""
        if new := self.token_ids[self._num_stored :]:
            self._tokens = _written(self._tokens, self._prompt_length + self._num_stored, new)
            self._num_stored += len(new)
        return self._tokens[: self._prompt_length + self._num_stored]


def _written(buffer: np.ndarray, start: int, values: Any) -> np.ndarray:
    """`buffer` with `values` from `start` on, or a larger copy of it. Earlier views stay valid."""
    end = start + len(values)
    if end > len(buffer):
        larger = np.zeros((end + end // 2, *buffer.shape[1:]), buffer.dtype)
        larger[: len(buffer)] = buffer
        buffer = larger
    buffer[start:end] = values
    return buffer
