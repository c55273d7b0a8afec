"""Reading a call's `tokenization_kwargs`."""

from collections.abc import Mapping
from typing import Any

from stepgraph.config import checks

_OPTIONS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")
_KNOWN = (*_OPTIONS, "truncation", "max_length", "padding")
_TRUNCATING = (True, "longest_first", "only_first")
_NOT_TRUNCATING = (False, "do_not_truncate")


def tokenization_options(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The fields of `RawRequest` that they set. The `InputProcessor` checks their values."""
    if kwargs is None:
        return {}
    given = checks.mapping("tokenization_kwargs", kwargs)
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        if name not in _KNOWN:
            hint = checks.nearest(name, _KNOWN)
            raise ValueError(f"{name!r} in tokenization_kwargs is not supported; {hint}")
    # Each prompt is tokenized alone, so padding to the longest adds nothing.
    checks.choice("padding", given.get("padding", False), (False, "do_not_pad", True, "longest"))

    options = {name: given[name] for name in _OPTIONS if name in given}
    truncation = given.get("truncation", False)
    if checks.choice("truncation", truncation, _TRUNCATING + _NOT_TRUNCATING) in _TRUNCATING:
        length = given.get("max_length", options.get("truncate_prompt_tokens", -1))
        if options.setdefault("truncate_prompt_tokens", length) != length:
            raise ValueError("max_length contradicts truncate_prompt_tokens; pass only one of them")
    elif "max_length" in given:
        raise ValueError("max_length in tokenization_kwargs needs truncation=True")
    return options
