"""From a finished request to its `RequestOutput`."""

from dataclasses import dataclass, replace

import numpy as np

from stepgraph.outputs import CompletionOutput, Logprobs, RequestOutput
from stepgraph.runtime.request import Request, Sequence
from stepgraph.runtime.text.detokenizer import CONTEXT_TOKENS
from stepgraph.runtime.text.tokenizer import Tokenizer


def request_output(request: Request, tokenizer: Tokenizer | None) -> RequestOutput:
    if not request.params.detokenize or request.delta_queue is not None:
        tokenizer = None  # the reader of a stream decodes its logprobs, outside the step loop
    prompt_logprobs = None
    if request.prompt_logprobs is not None:
        decode = ContextualDecoder(tokenizer, request.sequences[0].tokens, 1) if tokenizer else None
        prompt_logprobs = Logprobs(request.prompt_logprobs, decode, starts_with_none=True)
    completions = [_completion(sequence, tokenizer) for sequence in request.sequences]
    for index in range(len(completions), request.params.n):  # max_tokens=0 runs one sequence
        completions.append(replace(completions[0], index=index, token_ids=[]))
    return RequestOutput(
        request_id=request.id,
        prompt=request.prompt,
        prompt_token_ids=request.prompt_token_ids.tolist(),
        prompt_logprobs=prompt_logprobs,
        outputs=completions,
        finished=request.finished,
        num_cached_tokens=request.num_cached_tokens,
        metrics=request.metrics,
        lora_request=request.lora,
    )


def _completion(sequence: Sequence, tokenizer: Tokenizer | None) -> CompletionOutput:
    output = CompletionOutput(
        index=sequence.index,
        text=sequence.detokenizer.text if sequence.detokenizer else "",
        token_ids=sequence.tokens[sequence.prompt_length :].tolist(),
        finish_reason=sequence.finish_reason,
        stop_reason=sequence.stop_reason,
    )
    if sequence.logprobs is not None:
        entries = sequence.logprobs.read(0, len(output.token_ids))
        start = sequence.prompt_length
        decode = ContextualDecoder(tokenizer, sequence.tokens, start) if tokenizer else None
        output.logprobs = Logprobs(entries, decode)
        output.cumulative_logprob = float(output.logprobs.logprobs[:, 0].sum(dtype=np.float64))
    return output


@dataclass(frozen=True)
class ContextualDecoder:
    """Decodes a position's alternatives against the tokens that really came before it."""

    tokenizer: Tokenizer
    tokens: np.ndarray
    first_position: int

    def __call__(self, row: int, ids: list[int]) -> list[str]:
        end = self.first_position + row
        before = self.tokens[max(0, end - CONTEXT_TOKENS) : end].tolist()
        return self.tokenizer.continuations(before, ids)
