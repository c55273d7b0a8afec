"""From a `StructuredOutputsParams` to an llguidance matcher."""

import functools
import json
import re
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from stepgraph.config import checks
from stepgraph.runtime.sampling.grammars.vocabulary import Vocabulary
from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stepgraph.runtime.sampling.grammars.structural_tag import TagAutomaton

MAX_GRAMMAR_CHARACTERS = 2**20
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
"""Allows any tokenization of fixed text. Its canonical tokens may be special, or banned."""
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 100_000,
    "step_max_items": 5_000_000,
    "initial_lexer_fuel": 20_000_000,
    "step_lexer_fuel": 20_000_000,
}
"""llguidance's defaults suit a server, and would fail large grammars in the middle of a value."""
_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties")
_WITH_JSON = ("json", "json_object", "structural_tag")
_MAX_BASE_MATCHERS = 32
_BASE_MATCHER_BUDGET_SECONDS = 0.25


class _Source(NamedTuple):
    """All that a grammar is compiled from, and so its key in the cache."""

    kind: str
    text: str
    disable_any_whitespace: bool
    disable_additional_properties: bool


class Grammar:
    """Owns a grammar's base matchers, which stay at its start. Each sequence copies one.

    Copies share their base matcher's tables and lock, so computing masks in parallel needs several.
    """

    def __init__(self, build: Callable[[], Any], tag: "TagAutomaton | None") -> None:
        self.tag = tag
        """The structural tag that it is made from, if any."""
        started = time.perf_counter()
        self._build = build
        self._base_matchers = {0: build()}
        affordable = _BASE_MATCHER_BUDGET_SECONDS / (time.perf_counter() - started)
        self._max_base_matchers = min(_MAX_BASE_MATCHERS, int(affordable))

    def matcher(self, row: int = 0, num_rows: int = 1, num_grammars: int = 1) -> Any:
        """A new matcher for one of the `num_rows` rows that use this grammar.

        The limit on base matchers is divided among the `num_grammars` grammars that are running.
        """
        num_bases = max(1, min(num_rows, self._max_base_matchers // num_grammars))
        base = row % num_bases
        if base not in self._base_matchers:
            self._base_matchers[base] = self._build()
        return self._base_matchers[base].deep_copy()

    @functools.cached_property
    def supports_rollback(self) -> bool:
        """Whether matchers can roll back tokens: not if a lexeme has `stop` or `max_tokens`."""
        matcher = self.matcher()
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        return matcher.consume_token(allowed.bit_length() - 1) and matcher.rollback(1)


class GrammarCompiler:
    """Owns the cache of grammars: those that a request still uses, and the last 32."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._in_use = weakref.WeakValueDictionary[_Source, Grammar]()
        self._recent = functools.lru_cache(32)(self._find_or_compile)
        self._last: tuple[SamplingParams, Grammar] | None = None

    def grammar(self, params: SamplingParams) -> Grammar:
        """`params` is a snapshot that never changes, and that a call's prompts often share."""
        last = self._last
        if last and last[0] is params:
            return last[1]
        structure = params.structured_outputs
        assert structure, "only such requests have a grammar"
        kind, value = structure.constraint()
        options = {name: getattr(structure, name) for name in _JSON_OPTIONS}
        for name, is_set in options.items():
            if is_set and kind not in _WITH_JSON:
                raise ValueError(
                    f"structured_outputs.{name} does not apply to {kind}; leave it out"
                )
        text = _source_text(kind, value, params.bad_words or [])
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"structured_outputs.{kind} has {len(text)} characters; "
                f"the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        grammar = self._recent(_Source(kind, text, **options))
        self._last = (params, grammar)
        return grammar

    def _find_or_compile(self, source: _Source) -> Grammar:
        grammar = self._in_use.get(source) or self._compile(source)
        self._in_use[source] = grammar
        return grammar

    def _compile(self, source: _Source) -> Grammar:
        import llguidance

        from stepgraph.runtime.sampling.grammars.structural_tag import TagAutomaton

        kind = source.kind
        tokenizer = self.vocabulary.tokenizer
        try:
            tag = TagAutomaton(source.text, self.vocabulary) if kind == "structural_tag" else None
            lark = _NO_FORCING + self._lark(source, tag)
        except ValueError as error:
            raise _unusable(kind, str(error)) from None
        except RecursionError:
            raise _unusable(kind, "it is nested too deeply") from None
        limits = llguidance.LLParserLimits(verbose_errors=False, **_LIMITS)
        grammar = Grammar(
            lambda: llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits), tag
        )
        matcher = grammar.matcher()
        matcher.compute_bitmask()  # finds the grammars that nothing satisfies
        if matcher.is_error():
            raise _unusable(kind, matcher.get_error())
        return grammar

    def _lark(self, source: _Source, tag: "TagAutomaton | None") -> str:
        # Imported late, so that engines without grammars start sooner.
        from stepgraph.runtime.sampling.grammars import gbnf, gbnf_to_lark, rule_depth, schema
        from stepgraph.runtime.sampling.grammars.structural_tag_to_lark import (
            structural_tag_to_lark,
        )

        def schema_to_lark(text: str) -> str:
            return schema.schema_to_lark(
                text, source.disable_any_whitespace, source.disable_additional_properties
            )

        kind = source.kind
        text = source.text
        if tag:
            return structural_tag_to_lark(tag, self.vocabulary, schema_to_lark, _regex_to_lark)
        if kind in ("json", "json_object"):
            return schema_to_lark(text)
        if kind == "choice":  # as one lexeme, since the parser would track each label apart
            return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, json.loads(text)))}"
        if kind == "regex":
            return _regex_to_lark(text)
        if gbnf.is_gbnf(text):
            text = gbnf_to_lark.gbnf_to_lark(text, self.vocabulary.token_set)
        rule_depth.check_rule_depth(text)
        return text


def _regex_to_lark(regex: str) -> str:
    import llguidance

    converted = llguidance.LLMatcher.grammar_from_regex(regex)
    return json.loads(converted)["grammars"][0]["lark_grammar"]


def _unusable(kind: str, error: str) -> ValueError:
    cause = error.replace("<non-verbose/>", "").strip()[:500]
    cause = cause.replace("NoExtensionBias", "no text satisfies it")
    if "coerce_one_of" in cause:  # that option would allow invalid output
        cause = "a value could match two branches of a oneOf; use anyOf if it may"
    return ValueError(f"structured_outputs.{kind} cannot be used: {cause}")


def _source_text(kind: str, value: Any, bad_words: list[str]) -> str:
    name = f"structured_outputs.{kind}"
    if kind == "json_object":
        checks.flag(name, value)
        return '{"type": "object"}'
    if kind == "choice":
        labels = [checks.text(f"an entry of {name}", x) for x in checks.listed(name, value)]
        if not labels:
            raise ValueError(f"{name} is empty")
        return json.dumps(_without_words(labels, bad_words), ensure_ascii=False)
    if kind not in _WITH_JSON or isinstance(value, str):
        return checks.text(name, value)
    if kind == "structural_tag":
        if hasattr(value, "model_dump") and not isinstance(value, type):  # vLLM's or xgrammar's
            value = value.model_dump(by_alias=True)
    elif hasattr(value, "model_json_schema"):
        from stepgraph.runtime.sampling.grammars.pydantic_schemas import schema_of_class

        value = schema_of_class(value)
    try:
        return json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        expected = "a JSON schema" if kind == "json" else "JSON"
        raise ValueError(f"{name} is not {expected}: {error}") from None


def _without_words(labels: list[str], bad_words: list[str]) -> list[str]:
    """Drop labels with a bad word: banning its last token would be a dead end inside the label."""
    if not bad_words:
        return labels
    words = "|".join(re.escape(word.lstrip() or word) for word in bad_words)
    banned = re.compile(rf"(?<!\w)(?:{words})(?!\w)")
    kept = [label for label in labels if not banned.search(label)]
    if not kept:
        raise ValueError("every entry of structured_outputs.choice holds one of bad_words")
    return kept
