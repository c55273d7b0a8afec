"""Working out what an unknown name was meant to be. A name that is merely similar is no answer."""

import re
from collections.abc import Collection

_OTHER_NAMES = {
    "dtype": ("torch_dtype",),
    "max_model_len": ("max_length", "max_seq_len", "max_seq_length", "context_length", "n_ctx"),
    "tensor_parallel_size": ("tp", "tp_size", "num_gpus", "device_map"),
    "devices": ("device",),
    "quantization": ("quantization_config", "load_in_8bit", "load_in_4bit"),
    "max_tokens": ("max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_length"),
    "min_tokens": ("min_new_tokens",),
    "temperature": ("do_sample", "temp"),
    "n": ("num_return_sequences",),
    "stop": ("stop_strings", "stop_sequences"),
    "stop_token_ids": ("eos_token_id",),
    "logprobs": ("top_logprobs",),
    "structured_outputs": ("guided_decoding", "guided_json", "guided_regex", "response_format"),
    "json": ("schema", "json_schema"),
    "prompt": ("text",),
    "prompt_token_ids": ("input_ids",),
    "prompt_embeds": ("inputs_embeds",),
}
"""By our name: those of transformers, OpenAI and other engines for the same purpose."""

_ONE_GPU = (
    "the current GPU is used if there is one; devices=[...] names others by index, and "
    "tensor_parallel_size spreads the model over several"
)
_QUANTIZING = 'pass a quantized checkpoint, or quantization="fp8"'
ADVICE = {
    "do_sample": "temperature=0 is greedy, and any other temperature samples",
    "device": _ONE_GPU,
    "device_map": _ONE_GPU,
    "quantization_config": _QUANTIZING,
    "load_in_8bit": _QUANTIZING,
    "load_in_4bit": _QUANTIZING,
}
"""For those of the other names whose value would not suit ours."""


def our_name_for(name: str, known: Collection[str]) -> str | None:
    """The known name that does what `name` does in another library."""
    return next((x for x, others in _OTHER_NAMES.items() if name in others and x in known), None)


def intended_spelling(name: str, known: Collection[str]) -> str | None:
    """The one known name that `name` misspells or shortens, if there is just one."""
    words = _words(name)
    words_of = {other: _words(other) for other in known}
    for is_match in (_has_same_letters, _has_typos, _is_abbreviated, _is_shortened):
        matches = [other for other in words_of if is_match(words, words_of[other])]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _has_same_letters(words: list[str], known: list[str]) -> bool:
    return "".join(words) == "".join(known)


def _has_typos(words: list[str], known: list[str]) -> bool:
    """Word by word: as whole strings, max_tokens is close to min_tokens and to max_loras."""
    return len(words) == len(known) and all(map(_is_same_word, words, known))


def _is_same_word(word: str, known: str) -> bool:
    import difflib  # here, to keep it out of `import stepgraph`

    if word == known:
        return True
    if not (word + known).isalpha():  # another number is another thing
        return False
    return sorted(word) == sorted(known) or difflib.SequenceMatcher(a=word, b=known).ratio() >= 0.8


def _is_abbreviated(words: list[str], known: list[str]) -> bool:
    """One of several words is abbreviated on either side, as in max_model_length."""
    if not 1 < len(words) == len(known):
        return False
    pairs = [sorted(pair, key=len) for pair in zip(words, known, strict=True) if pair[0] != pair[1]]
    if len(pairs) != 1:
        return False
    short, long = pairs[0]
    return len(short) >= 3 and long.isalpha() and long.startswith(short)


def _is_shortened(words: list[str], known: list[str]) -> bool:
    return len(words) > 1 and words in (known[: len(words)], known[-len(words) :])
