"""A reference sampler: transformers' logits processors, and plain loops where it has none."""

import collections

import torch
import transformers

from tests.checkpoints import EOS, tokenizer


def processed_logprobs(raw_logits, prompt, output, params):
    history = torch.tensor([prompt + output])
    logits = raw_logits[None].clone()
    if params.allowed_token_ids:
        others = sorted(set(range(len(raw_logits))) - set(params.allowed_token_ids))
        logits = transformers.SuppressTokensLogitsProcessor(others)(history, logits)
    for token, bias in (params.logit_bias or {}).items():
        logits[0, token] += bias
    stop_ids = [EOS, *(params.stop_token_ids or ())]
    min_tokens = transformers.MinNewTokensLengthLogitsProcessor(
        len(prompt), params.min_tokens, stop_ids
    )
    logits = min_tokens(history, logits)
    logits = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        history, logits
    )
    for token, count in collections.Counter(output).items():
        logits[0, token] -= params.frequency_penalty * count + params.presence_penalty
    if params.bad_words:
        only_output = torch.tensor([[-1, *output]])
        logits = transformers.NoBadWordsLogitsProcessor(tokenizations_of(params.bad_words))(
            only_output, logits
        )
    if size := (params.extra_args or {}).get("no_repeat_ngram_size"):
        logits = transformers.NoRepeatNGramLogitsProcessor(size)(history, logits)
    if params.temperature:
        logits = transformers.TemperatureLogitsWarper(params.temperature)(history, logits)
        logits = transformers.MinPLogitsWarper(params.min_p)(history, logits)
        if params.top_k > 0:
            logits = transformers.TopKLogitsWarper(params.top_k)(history, logits)
        if params.top_p < 1:
            logits = transformers.TopPLogitsWarper(params.top_p)(history, logits)
    return logits[0].log_softmax(0)


def tokenizations_of(words):
    tokenizations = []
    for word in words:
        bare, spaced = tokenizer()([word, f" {word}"], add_special_tokens=False)["input_ids"]
        tokenizations += [bare, spaced]
    return tokenizations
