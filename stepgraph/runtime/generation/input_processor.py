"""From prompts and `SamplingParams` to requests for completions."""

from collections import abc
from typing import Any

from stepgraph.config import checks
from stepgraph.runtime.engine.input_processor import InputProcessor
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.text.detokenizer import Detokenizer
from stepgraph.runtime.text.tokenizer import Tokenizer
from stepgraph.sampling_params import SamplingParams

_TOKEN_ID_FIELDS = ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids")
_TEXT_FIELDS = ("stop", "bad_words", "structured_outputs", "thinking_token_budget")


class GenerationInputProcessor(InputProcessor[SamplingParams]):
    """A request gets a sequence for each of its `n` completions."""

    _truncation_side = "left"

    def _check_text(self, tokenizer: Tokenizer, text: str, raw: RawRequest) -> None:
        if not text:
            raise ValueError("the prompt is empty")
        if not raw.truncate_prompt_tokens:
            tokenizer.check_length(text, self._limits.max_model_len)

    def _encode(
        self, tokenizer: Tokenizer, texts: list[str], raw: RawRequest
    ) -> abc.Sequence[abc.Sequence[int]]:
        if raw.truncate_prompt_tokens:
            side = raw.truncation_side or self._truncation_side
            texts = tokenizer.shortened(texts, self._limits.max_model_len, side)
        may_add = self._modality is None or self._modality.special_tokens
        return tokenizer.encode(texts, may_add and raw.add_special_tokens)

    def _check_params(self, given: Any) -> SamplingParams:
        if not isinstance(given, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams, or a list of them", given)
        params = given.snapshot()
        for name in _TOKEN_ID_FIELDS:
            if ids := getattr(params, name):
                checks.integer(f"an id in {name}", max(ids), 0, self._limits.vocab_size - 1)
        if self._tokenizer is None:
            for name in _TEXT_FIELDS:
                if getattr(params, name) not in (None, []):
                    raise ValueError(f"{name} needs a tokenizer, but skip_tokenizer_init is set")
        else:
            for stop in params.stop or ():  # here, so that the step loop finds them ready
                self._tokenizer.tokens_that_may_write(stop[-1])
        return params

    def _check_length(self, length: int, params: SamplingParams) -> None:
        max_model_len = self._limits.max_model_len
        is_prompt_only = params.max_tokens == 0
        # The model need not read the last token of a prompt that is only scored.
        num_computed = length - 1 if is_prompt_only else length
        if is_prompt_only and num_computed > max_model_len:
            raise ValueError(
                f"the prompt has {length} tokens, and max_model_len={max_model_len} scores at "
                f"most {max_model_len + 1}; shorten it or raise max_model_len"
            )
        if not is_prompt_only and length >= max_model_len:
            raise ValueError(  # OpenAI's clients look for the words of the second sentence
                f"the prompt has {length} tokens, which leaves no room for output in "
                f"max_model_len={max_model_len}. This model's maximum context length is "
                f"{max_model_len} tokens: shorten the prompt or raise max_model_len"
            )
        self._require_room_in_cache(length, num_computed)

    def _longest_prompt(self, params: SamplingParams) -> int:
        max_model_len = self._limits.max_model_len
        if params.max_tokens is None or params.max_tokens >= max_model_len:
            return max_model_len - 1  # no prompt leaves that much room, so any room will do
        return max_model_len - params.max_tokens

    def _add_sequences(self, request: Request, params: SamplingParams) -> None:
        request.sampling_params = params
        prompt = request.prompt_token_ids
        if params.max_tokens == 0:  # its completions are all empty, so one sequence serves
            request.sequences.append(Sequence(request, 0, prompt, len(prompt), is_prompt_only=True))
            return

        # A sequence's last token is never computed, and so takes no room in the cache.
        max_length = min(self._limits.max_model_len, self._max_cached_length + 1)
        if params.max_tokens:
            max_length = min(max_length, len(prompt) + params.max_tokens)
        for index in range(params.n):
            sequence = Sequence(request, index, prompt, max_length)
            sequence.seed = ((params.seed or 0) + index) % 2**64
            if self._tokenizer and params.detokenize:
                sequence.detokenizer = Detokenizer(self._tokenizer, params, len(prompt))
            request.sequences.append(sequence)
