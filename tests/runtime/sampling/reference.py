"""The sampler's rules once more: transformers' processors, and plain loops where it has none."""

import collections

import torch
import transformers

from tests.checkpoints import EOS, tokenizer


def processed_logprobs(logits, prompt, output, params):
    history, scores = torch.tensor([prompt + output]), logits[None].clone()
    if params.allowed_token_ids:
        others = sorted(set(range(len(logits))) - set(params.allowed_token_ids))
        scores = transformers.SuppressTokensLogitsProcessor(others)(history, scores)
    for token, bias in (params.logit_bias or {}).items():
        scores[0, token] += bias
    endings = [EOS, *(params.stop_token_ids or ())]
    at_least = transformers.MinNewTokensLengthLogitsProcessor(
        len(prompt), params.min_tokens, endings
    )
    scores = at_least(history, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        history, scores
    )
    for token, count in collections.Counter(output).items():
        scores[0, token] -= params.frequency_penalty * count + params.presence_penalty
    if params.bad_words:
        only_output = torch.tensor([[-1, *output]])
        scores = transformers.NoBadWordsLogitsProcessor(forms_of(params.bad_words))(
            only_output, scores
        )
    if size := (params.extra_args or {}).get("no_repeat_ngram_size"):
        scores = transformers.NoRepeatNGramLogitsProcessor(size)(history, scores)
    if params.temperature:
        scores = transformers.TemperatureLogitsWarper(params.temperature)(history, scores)
        scores = transformers.MinPLogitsWarper(params.min_p)(history, scores)
        if params.top_k > 0:
            scores = transformers.TopKLogitsWarper(params.top_k)(history, scores)
        if params.top_p < 1:
            scores = transformers.TopPLogitsWarper(params.top_p)(history, scores)
    return scores[0].log_softmax(0)


def forms_of(words):
    forms = []
    for word in words:
        bare, spaced = tokenizer()([word, f" {word}"], add_special_tokens=False)["input_ids"]
        forms += [bare, spaced]
    return forms
