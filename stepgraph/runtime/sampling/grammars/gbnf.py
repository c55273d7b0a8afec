"""Parsing GBNF, llama.cpp's grammar format, into expressions."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

MAX_NESTING = 100
MAX_REPETITIONS = 1_000_000
LAST_CODE_POINT = 0x10FFFF

_SPACE = re.compile(r"(?:\s|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]+")
_RULE_HEAD = re.compile(r"([\w-]++)\s*::=")
_COUNTS = re.compile(r"\{\s*([0-9]{0,9})\s*(,?)\s*([0-9]{0,9})\s*\}")
_TOKEN = re.compile(r"(!?)(<[^<>\s]+>)")
_HEX_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_NAMED_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

Ranges = tuple[tuple[int, int], ...]
"""Code points, as sorted, disjoint and inclusive ranges."""


@dataclass(frozen=True)
class Literal:
    """Fixed text, which may be empty."""

    text: str


@dataclass(frozen=True)
class CharacterClass:
    """One character out of a set."""

    ranges: Ranges


@dataclass(frozen=True)
class Token:
    """One token of the vocabulary, written `<name>` or `<[ids]>`, or any token but that."""

    source: str
    negated: bool


@dataclass(frozen=True)
class Reference:
    """A use of a rule."""

    name: str


@dataclass(frozen=True)
class Concatenation:
    """Its parts, one after another."""

    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Alternation:
    """Any one of its parts."""

    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Repetition:
    """Its part, from `low` to `high` times. None is no limit."""

    part: "Expression"
    low: int
    high: int | None


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A regular expression that llguidance's lexer matches whole. Each use is its own object."""

    expression: "Expression"


Expression = (
    Literal | CharacterClass | Token | Reference | Concatenation | Alternation | Repetition | Lexeme
)
Rules = dict[str, Expression]


def children(expression: Expression) -> tuple[Expression, ...]:
    if isinstance(expression, Concatenation | Alternation):
        return expression.parts
    if isinstance(expression, Repetition):
        return (expression.part,)
    return ()


def map_children(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    if isinstance(expression, Concatenation | Alternation):
        return type(expression)(tuple(map(change, expression.parts)))
    if isinstance(expression, Repetition):
        return Repetition(change(expression.part), expression.low, expression.high)
    return expression


def leaves(expression: Expression) -> Iterator[Expression]:
    parts = children(expression)
    if not parts:
        yield expression
    for part in parts:
        yield from leaves(part)


def is_gbnf(source: str) -> bool:
    """Whether its first statement is a GBNF rule. Any other grammar is Lark."""
    return _Parser(source).at_rule()


def parse_gbnf(source: str) -> Rules:
    return _Parser(source).rules()


class _Parser:
    """A recursive-descent parser that owns a position in the source.

    A rule runs until the next one begins, so a line may break anywhere.
    """

    def __init__(self, source: str) -> None:
        self._source = source.removeprefix("\ufeff")
        self._position = 0
        self._skip_space()

    def at_rule(self) -> bool:
        return _RULE_HEAD.match(self._source, self._position) is not None

    def rules(self) -> Rules:
        rules = {}
        while self._peek():
            head = self._take(_RULE_HEAD)
            if head is None:
                self._fail("expected a rule, as in `name ::= ...`")
            rules[head[1]] = self._alternation(depth=0)
        return rules

    def _alternation(self, depth: int) -> Expression:
        if depth > MAX_NESTING:
            self._fail(f"it is nested more than {MAX_NESTING} levels deep")
        parts = [self._concatenation(depth)]
        while self._take_character("|"):
            parts.append(self._concatenation(depth))
        return parts[0] if len(parts) == 1 else Alternation(tuple(parts))

    def _concatenation(self, depth: int) -> Expression:
        parts = []
        self._skip_space()
        while self._peek() not in ("", "|", ")") and not self.at_rule():
            part = self._atom(depth)
            self._skip_space()
            while counts := self._counts():
                part = Repetition(part, *counts)
                self._skip_space()
            parts.append(part)
        if not parts:
            return Literal("")
        return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))

    def _atom(self, depth: int) -> Expression:
        if self._take_character('"'):
            characters = []
            while not self._take_character('"'):
                characters.append(self._character())
            return Literal("".join(characters))
        if self._take_character("["):
            return self._character_class()
        if self._take_character("."):
            return CharacterClass(_normalized([], negated=True))
        if self._take_character("("):
            group = self._alternation(depth + 1)
            if not self._take_character(")"):
                self._fail("expected `)`")
            return group
        if token := self._take(_TOKEN):
            return Token(token[2], negated=bool(token[1]))
        if name := self._take(_NAME):
            return Reference(name[0])
        self._fail(f"unexpected {self._peek()!r}")

    def _counts(self) -> tuple[int, int | None] | None:
        operator = self._peek()
        if operator in _OPERATORS:
            self._position += 1
            return _OPERATORS[operator]
        counts = self._take(_COUNTS)
        if counts is None:
            return None
        if not counts[2] and (not counts[1] or counts[3]):
            self._fail("expected counts, as in `{2}`, `{2,}` or `{2,5}`")
        low = int(counts[1] or 0)
        high = int(counts[3]) if counts[3] else None
        if not counts[2]:
            high = low
        if high is not None and high < low:
            self._fail(f"the counts {counts[0]} are out of order")
        if max(low, high or 0) > MAX_REPETITIONS:
            self._fail(f"a count is above {MAX_REPETITIONS}")
        return low, high

    def _character_class(self) -> CharacterClass:
        negated = self._take_character("^")
        ranges = []
        while not self._take_character("]"):
            low = ord(self._character())
            high = low
            if not self._source.startswith("-]", self._position) and self._take_character("-"):
                high = ord(self._character())
            if low <= high:  # llama.cpp lets a reversed range match nothing
                ranges.append((low, high))
        normalized = _normalized(ranges, negated)
        if not normalized:
            self._fail("no character is in this class")
        return CharacterClass(normalized)

    def _character(self) -> str:
        if escape := self._take(_HEX_ESCAPE):
            code_point = int(escape[1][1:], 16)
            if code_point > LAST_CODE_POINT:
                self._fail(f"{escape[0]} is not a character")
            return chr(code_point)
        escaped = self._take_character("\\")
        character = self._peek()
        if not character:
            self._fail("a string or a character class is not closed")
        if escaped and character.isalnum() and character not in _NAMED_ESCAPES:
            self._fail(f"GBNF has no escape \\{character}")
        self._position += 1
        return _NAMED_ESCAPES.get(character, character) if escaped else character

    def _peek(self) -> str:
        return self._source[self._position : self._position + 1]

    def _take_character(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._source, self._position)
        if match:
            self._position = match.end()
        return match

    def _skip_space(self) -> None:
        self._take(_SPACE)

    def _fail(self, cause: str) -> NoReturn:
        line = self._source.count("\n", 0, self._position) + 1
        raise ValueError(f"line {line}: {cause}")


def _normalized(ranges: list[tuple[int, int]], negated: bool) -> Ranges:
    """Without the surrogates, which UTF-8 cannot encode."""
    excluded = ranges if negated else _complement(ranges)
    return tuple(_complement([*excluded, (0xD800, 0xDFFF)]))


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps = []
    start = 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    if start <= LAST_CODE_POINT:
        gaps.append((start, LAST_CODE_POINT))
    return gaps
