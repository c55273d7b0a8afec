"""Choosing the lexemes of a GBNF grammar, so that a greedy lexer keeps its language.

GBNF has no lexer. llguidance has one that never backtracks: a lexeme ends only when no lexeme
that began with it can take the next character. Lexemes of one character are always right, but a
mask inside a string then costs milliseconds instead of microseconds. So we start from the largest
regular subexpressions, and split those that the lexer might get wrong.

Sets of characters and sets of lexemes are bit masks.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stepgraph.runtime.sampling.grammars.gbnf import (
    Alternation,
    CharacterClass,
    Concatenation,
    Expression,
    Lexeme,
    Literal,
    Reference,
    Repetition,
    Rules,
    Token,
    children,
    leaves,
    map_children,
)

_NON_ASCII = 128
"""All other characters share this bit, which can only make the analysis more cautious."""
_ANALYSIS_BUDGET = 20_000
"""Lexemes, summed over the rounds of splitting. Past it, all are split into characters."""


@dataclass(frozen=True)
class _Summary:
    """The characters of a regular expression. Each set may be too large, but never too small."""

    nullable: bool = True
    first: int = 0
    continuing: int = 0  # those that can extend a match that is not empty
    used: int = 0


def choose_lexemes(rules: Rules) -> Rules:
    """The parser's rules, whose leaves are `Lexeme`, `Token` and `Reference`."""
    return _Splitter(rules).run()


class _Splitter:
    """Owns the parser's rules while their lexemes are split."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._regular = _regular_rules(rules)
        self._summaries: dict[str, _Summary] = {}
        self._parser_rules = {
            name: self._with_lexemes(body)
            for name, body in rules.items()
            if name == "root" or name not in self._regular
        }

    def run(self) -> Rules:
        budget = _ANALYSIS_BUDGET
        while True:
            lexemes = [
                leaf
                for body in self._parser_rules.values()
                for leaf in leaves(body)
                if isinstance(leaf, Lexeme)
            ]
            budget -= len(lexemes)
            unsafe = self._unsafe(lexemes) if budget > 0 else lexemes
            to_split = {x for x in unsafe if not _is_one_character(x.expression)}
            if not to_split:
                return self._parser_rules
            for name, body in list(self._parser_rules.items()):
                self._parser_rules[name] = self._split(body, to_split)

    def _with_lexemes(self, expression: Expression) -> Expression:
        if _is_regular(expression, self._regular):
            return Lexeme(expression)
        return map_children(expression, self._with_lexemes)

    def _split(self, expression: Expression, to_split: set[Lexeme]) -> Expression:
        if not isinstance(expression, Lexeme):
            return map_children(expression, lambda part: self._split(part, to_split))
        if expression not in to_split:
            return expression
        inner = expression.expression
        if isinstance(inner, Literal):
            return Concatenation(tuple(Lexeme(Literal(character)) for character in inner.text))
        if isinstance(inner, Reference):
            self._parser_rules.setdefault(inner.name, Lexeme(self._rules[inner.name]))
        return map_children(inner, Lexeme)

    def _unsafe(self, lexemes: list[Lexeme]) -> list[Lexeme]:
        """The lexemes that a greedy lexer may get wrong.

        Such a lexeme can continue with the first character of one that follows it, or has a
        rival: a different lexeme that can begin at the same position with the same character.
        """
        summaries = [self._summary(lexeme.expression) for lexeme in lexemes]
        order = _LexemeOrder(self._parser_rules, lexemes, summaries)
        starting_with = [0] * (_NON_ASCII + 1)  # by character, the lexemes that can begin with it
        for index, summary in enumerate(summaries):
            for character in _members(summary.first):
                starting_with[character] |= 1 << index

        def starting_with_any(characters: int) -> int:
            return _union(starting_with[character] for character in _members(characters))

        overlapping = [starting_with_any(summary.first) for summary in summaries]
        rivals = order.rivals(overlapping)

        unsafe = []
        for index, lexeme in enumerate(lexemes):
            swallowed = starting_with_any(summaries[index].continuing)
            # Equal expressions advance and end together.
            others = (lexemes[x].expression for x in _members(rivals[index]))
            if swallowed & order.follow[index] or any(x != lexeme.expression for x in others):
                unsafe.append(lexeme)
        return unsafe

    def _summary(self, expression: Expression) -> _Summary:
        if isinstance(expression, Reference):
            name = expression.name
            if name not in self._summaries:
                self._summaries[name] = self._summary(self._rules[name])
            return self._summaries[name]
        if isinstance(expression, Literal):
            bits = [1 << min(ord(character), _NON_ASCII) for character in expression.text]
            return _Summary(nullable=not bits, first=_union(bits[:1]), used=_union(bits))
        if isinstance(expression, CharacterClass):
            characters = _union(
                (2 << min(high, _NON_ASCII)) - (1 << min(low, _NON_ASCII))
                for low, high in expression.ranges
            )
            return _Summary(nullable=False, first=characters, used=characters)
        parts = [self._summary(part) for part in children(expression)]
        if isinstance(expression, Repetition):
            return _repeated(parts[0], expression)
        return functools.reduce(_either if isinstance(expression, Alternation) else _joined, parts)


class _LexemeOrder:
    """Owns the FIRST and FOLLOW sets of the parser's rules, as sets of lexemes."""

    def __init__(self, rules: Rules, lexemes: list[Lexeme], summaries: list[_Summary]) -> None:
        self._index = {lexeme: index for index, lexeme in enumerate(lexemes)}
        self._summaries = summaries
        self._rule_first = dict.fromkeys(rules, (False, 0))
        self._rule_follow = dict.fromkeys(rules, 0)
        self.follow = [0] * len(lexemes)
        before = None
        while before != (self._rule_first, self._rule_follow):
            before = (dict(self._rule_first), dict(self._rule_follow))
            for name, body in reversed(rules.items()):
                self._rule_first[name] = self._first(body)
            for name, body in rules.items():
                self._add_follow(body, self._rule_follow[name])

    def rivals(self, overlapping: list[int]) -> list[int]:
        """For each lexeme, those that may begin at the same position with the same character."""
        alongside = [0] * len(self.follow)
        _, start = self._rule_first["root"]
        for index in _members(start):
            alongside[index] = start

        @functools.cache
        def expected_after(matched: int) -> int:
            return _union(self.follow[x] for x in _members(matched))

        pending = set(range(len(self.follow)))
        while pending:
            index = pending.pop()
            matched = (alongside[index] & overlapping[index]) | 1 << index
            expected = expected_after(matched)
            for successor in _members(self.follow[index]):
                added = expected & ~alongside[successor]
                alongside[successor] |= added
                if added & overlapping[successor]:
                    pending.add(successor)
        return list(map(operator.and_, alongside, overlapping))

    def _first(self, expression: Expression) -> tuple[bool, int]:
        """Whether it is nullable, and the lexemes that it can begin with."""
        if isinstance(expression, Lexeme):
            index = self._index[expression]
            return self._summaries[index].nullable, 1 << index
        if isinstance(expression, Reference):
            return self._rule_first[expression.name]
        if isinstance(expression, Token):
            # Treated as empty, so that the lexemes after two tokens that both match are rivals.
            return True, 0
        if isinstance(expression, Repetition):
            nullable, first = self._first(expression.part)
            return nullable or expression.low == 0, first
        if isinstance(expression, Alternation):
            parts = [self._first(part) for part in expression.parts]
            return any(nullable for nullable, _ in parts), _union(first for _, first in parts)
        found = 0
        for part in children(expression):
            nullable, first = self._first(part)
            found |= first
            if not nullable:
                return False, found
        return True, found

    def _add_follow(self, expression: Expression, follow: int) -> None:
        if isinstance(expression, Lexeme):
            self.follow[self._index[expression]] |= follow
        elif isinstance(expression, Reference):
            self._rule_follow[expression.name] |= follow
        elif isinstance(expression, Repetition) and expression.high != 1:
            _, first = self._first(expression.part)
            self._add_follow(expression.part, follow | first)
        elif isinstance(expression, Concatenation):
            for part in reversed(expression.parts):
                self._add_follow(part, follow)
                nullable, first = self._first(part)
                follow = first | follow if nullable else first
        else:
            for part in children(expression):
                self._add_follow(part, follow)


def _regular_rules(rules: Rules) -> set[str]:
    """The rules that reach neither a token nor a recursive rule."""
    regular: set[str] = set()
    count = -1
    while count != len(regular):
        count = len(regular)
        for name, body in reversed(rules.items()):
            if name not in regular and _is_regular(body, regular):
                regular.add(name)
    return regular


def _is_regular(expression: Expression, regular_rules: set[str]) -> bool:
    return not any(
        isinstance(leaf, Token) or (isinstance(leaf, Reference) and leaf.name not in regular_rules)
        for leaf in leaves(expression)
    )


def _is_one_character(expression: Expression) -> bool:
    if isinstance(expression, Literal):
        return len(expression.text) <= 1
    return isinstance(expression, CharacterClass)


def _either(left: _Summary, right: _Summary) -> _Summary:
    used = left.used | right.used
    ambiguous = left.first & right.first
    continuing = used if ambiguous else left.continuing | right.continuing
    return _Summary(left.nullable or right.nullable, left.first | right.first, continuing, used)


def _joined(left: _Summary, right: _Summary) -> _Summary:
    used = left.used | right.used
    first = left.first | right.first if left.nullable else left.first
    undecided = left.continuing | left.first if left.nullable else left.continuing
    continuing = right.continuing
    if undecided & right.first:
        continuing = used
    elif right.nullable:
        continuing |= left.continuing | right.first
    return _Summary(left.nullable and right.nullable, first, continuing, used)


def _repeated(part: _Summary, repetition: Repetition) -> _Summary:
    continuing = part.continuing
    if repetition.high != 1:
        if part.continuing & part.first:
            continuing = part.used
        elif part.nullable or repetition.low != repetition.high:
            continuing |= part.first
    return _Summary(part.nullable or repetition.low == 0, part.first, continuing, part.used)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
