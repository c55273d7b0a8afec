"""Turning two texts, such as a query and a document, into one prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks
from stepgraph.models.pooling import DOCUMENT, QUERY, PoolingConfig
from stepgraph.runtime.engine.prompt import Prompt
from stepgraph.runtime.engine.raw_request import RawRequest
from stepgraph.runtime.text.chat.messages import Message, text_part
from stepgraph.runtime.text.chat.renderer import ChatRenderer
from stepgraph.runtime.text.tokenizer import Tokenizer

_KEYS = {"prompt", "text_pair", "cache_salt"}
_PLACEHOLDER = "\ue000"  # a private-use character, which no template has
_NAMES_BOTH_ROLES = re.compile(rf"""(?s)(?=.*["']{QUERY}["'])(?=.*["']{DOCUMENT}["'])""")


@dataclass
class PairPrompt(Prompt):
    """`text` is the first of its texts."""

    text_pair: str = ""
    prefix: str = ""
    """A named prompt. It goes before the first text, or into a template's system message."""
    template_options: dict[str, Any] | None = None
    """None if it needs no template."""
    type_ids: bytes | None = None


class PairTokenizer:
    """Joins a pair as the tokenizer does, or with a chat template. The longer text is cut first."""

    def __init__(
        self, tokenizer: Tokenizer, pooling: PoolingConfig, template: str | None, max_model_len: int
    ) -> None:
        """`template` is the engine's `chat_template`."""
        self._tokenizer = tokenizer
        self._pooling = pooling
        self._max_model_len = max_model_len
        self._renderer = ChatRenderer(tokenizer, max_model_len, None, None, template)
        self._has_own_template = template is not None
        stored = tokenizer.wrapped.chat_template
        self._has_template = (
            self._has_own_template
            or pooling.pair_template_kwargs is not None
            or (pooling.concatenates_pairs and bool(_NAMES_BOTH_ROLES.match(str(stored))))
        )
        # vLLM applies no template unasked, so its users may have written one out in the query.
        self._opening = None
        if self._has_template and pooling.concatenates_pairs and not self._has_own_template:
            probe = PairPrompt("", template_options={"add_generation_prompt": False})
            text = self._join(probe, _PLACEHOLDER, _PLACEHOLDER)
            self._opening = text.partition(_PLACEHOLDER)[0].partition("\n")[0].rstrip()

    def parse(self, fields: Mapping[str, Any], prefix: str, raw: RawRequest) -> PairPrompt:
        if not fields.keys() <= _KEYS:
            checks.choice("a key of a pair", next(iter(fields.keys() - _KEYS)), sorted(_KEYS))
        prompt = PairPrompt(
            checks.text("a pair's first text", fields.get("prompt")),
            text_pair=checks.text("a pair's second text", fields["text_pair"]),
            prefix=prefix,
        )
        if fields.get("cache_salt") is not None:
            prompt.cache_salt = checks.text("cache_salt", fields["cache_salt"])
        extra = raw.params.extra_kwargs
        if extra or self._has_template:
            prompt.template_options = self._template_options(str(prompt.text), extra or {})
        return prompt

    def tokenize(self, prompts: list[PairPrompt], raw: RawRequest) -> None:
        """All have the tokenizer options of `raw`."""
        length = raw.truncate_prompt_tokens
        max_tokens = self._max_model_len if length == -1 else length
        joined: list[PairPrompt] = []
        plain: list[PairPrompt] = []
        for prompt in prompts:
            is_joined = prompt.template_options is not None or self._pooling.concatenates_pairs
            (joined if is_joined else plain).append(prompt)
        if joined:
            self._tokenize_joined(joined, raw, max_tokens)
        if plain:
            pairs = [(prompt.prefix + str(prompt.text), prompt.text_pair) for prompt in plain]
            encoded = self._tokenizer.encode_pairs(
                pairs, raw.add_special_tokens, max_tokens, raw.truncation_side
            )
            for prompt, (token_ids, type_ids) in zip(plain, encoded, strict=True):
                prompt.token_ids = token_ids
                prompt.type_ids = type_ids

    def _template_options(self, query: str, extra: dict[str, Any]) -> dict[str, Any] | None:
        template = extra.get("chat_template")
        variables = extra.get("chat_template_kwargs") or {}
        is_written_out = self._opening and query.startswith(self._opening)
        if template is None and (is_written_out or not self._has_template):
            if variables:
                raise ValueError("chat_template_kwargs needs a chat_template for the pair")
            return None
        stated = self._pooling.pair_template_kwargs or {}
        return {"add_generation_prompt": False, **stated, **variables, "chat_template": template}

    def _tokenize_joined(
        self, prompts: list[PairPrompt], raw: RawRequest, max_tokens: int | None
    ) -> None:
        """Cuts the texts and never the template, whose end asks the model for its verdict."""
        tokenizer = self._tokenizer
        side = raw.truncation_side or "right"
        firsts = [str(prompt.text) for prompt in prompts]
        seconds = [prompt.text_pair for prompt in prompts]
        if max_tokens:
            firsts = tokenizer.shortened(firsts, max_tokens, side)
            seconds = tokenizer.shortened(seconds, max_tokens, side)
        while True:
            for prompt, first, second in zip(prompts, firsts, seconds, strict=True):
                prompt.text = self._join(prompt, first, second)
            self._encode_texts(prompts, raw.add_special_tokens)
            if not max_tokens:
                return
            too_long = [i for i, x in enumerate(prompts) if len(x.token_ids) > max_tokens]
            if not too_long:
                return

            # Tokens may merge differently at a cut, so the result is checked again.
            prompts = [prompts[index] for index in too_long]
            texts = [text for index in too_long for text in (firsts[index], seconds[index])]
            lengths = iter(map(len, tokenizer.encode(texts, False)))
            limits: list[int] = []
            for prompt in prompts:
                excess = len(prompt.token_ids) - max_tokens
                limits += _longest_first(next(lengths), next(lengths), excess, max_tokens)
            texts = tokenizer.truncate_texts(texts, limits, side)
            firsts = texts[0::2]
            seconds = texts[1::2]

    def _join(self, prompt: PairPrompt, first: str, second: str) -> str:
        if prompt.template_options is None:
            return prompt.prefix + first + second
        turns = [("system", prompt.prefix)] if prompt.prefix else []
        turns += [(QUERY, first), (DOCUMENT, second)]
        messages = [Message(role, [text_part(text)]) for role, text in turns]
        return self._renderer.render_text(messages, prompt.template_options)

    def _encode_texts(self, prompts: list[PairPrompt], add_special_tokens: bool) -> None:
        wants_special = [add_special_tokens and self._lacks_special_tokens(x) for x in prompts]
        for adds in set(wants_special):
            chosen = [x for x, wants in zip(prompts, wants_special, strict=True) if wants == adds]
            encoded = self._tokenizer.encode([str(prompt.text) for prompt in chosen], adds)
            for prompt, token_ids in zip(chosen, encoded, strict=True):
                prompt.token_ids = token_ids

    def _lacks_special_tokens(self, prompt: PairPrompt) -> bool:
        """A checkpoint's template writes them. One that was made for vLLM may not."""
        options = prompt.template_options
        if options is not None and not (options["chat_template"] or self._has_own_template):
            return False
        named = self._tokenizer.wrapped.special_tokens_map
        first_token = named.get("bos_token") or named.get("cls_token")
        return not (first_token and str(prompt.text).startswith(first_token))


def _longest_first(first: int, second: int, excess: int, max_tokens: int) -> tuple[int, int]:
    """The lengths of two texts that lose `excess` tokens, one at a time from the longer."""
    room = first + second - excess
    if room < 2:
        raise ValueError(f"truncating to {max_tokens} tokens leaves no room for a pair's texts")
    kept = min(first, max(room - second, room // 2))
    return kept, room - kept
