"""Translating GBNF to llguidance's Lark, with the same language."""

import json
from collections.abc import Callable

from stepgraph.config import checks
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
    parse_gbnf,
)
from stepgraph.runtime.sampling.grammars.lexemes import choose_lexemes

_EMPTY = Literal("")


def gbnf_to_lark(source: str, token_set: Callable[[str, bool], str]) -> str:
    """`token_set` gives the Lark for a `<token>`, and is told whether that is negated."""
    rules = _reachable(parse_gbnf(source))
    rules = {name: _without_tail_recursion(name, body) for name, body in rules.items()}
    return _LarkWriter(rules, token_set).write(choose_lexemes(rules))


def _reachable(rules: Rules) -> Rules:
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    names = ["root"]
    found = {"root": rules["root"]}
    for name in names:
        for leaf in leaves(rules[name]):
            if not isinstance(leaf, Reference) or leaf.name in found:
                continue
            if leaf.name not in rules:
                nearest = checks.nearest(leaf.name, rules)
                raise ValueError(f"the rule {leaf.name!r} is not defined; {nearest}")
            found[leaf.name] = rules[leaf.name]
            names.append(leaf.name)
    return found


def _without_tail_recursion(name: str, body: Expression) -> Expression:
    """`a ::= x a | y` becomes `x* y`. An Earley parser slows with each level of right recursion."""
    loops, exits = _split_tail_calls(body, Reference(name))
    if not loops or not exits:
        return body
    return Concatenation((Repetition(_any_of(loops), 0, None), _any_of(exits)))


def _split_tail_calls(
    expression: Expression, call: Reference
) -> tuple[list[Expression], list[Expression]]:
    """The alternatives that end with `call`, without it, and the other alternatives."""
    if expression == call:
        return [_EMPTY], []
    loops: list[Expression] = []
    exits: list[Expression] = []
    if isinstance(expression, Alternation):
        for part in expression.parts:
            part_loops, part_exits = _split_tail_calls(part, call)
            loops += part_loops
            exits += part_exits
    elif isinstance(expression, Concatenation):
        *start, last = expression.parts
        last_loops, last_exits = _split_tail_calls(last, call)
        if last_loops:
            loops.append(Concatenation((*start, _any_of(last_loops))))
        if last_exits:
            exits.append(Concatenation((*start, _any_of(last_exits))))
    elif isinstance(expression, Repetition) and (expression.low, expression.high) == (0, 1):
        loops, exits = _split_tail_calls(expression.part, call)
        exits.append(_EMPTY)
    return (loops, exits) if loops else ([], [expression])


def _any_of(parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Alternation(tuple(parts))


class _LarkWriter:
    """Owns the Lark definitions written so far.

    Rules are numbered, since Lark reads meaning into a name's case. Each subexpression gets a
    definition of its own, since llguidance limits nesting.
    """

    def __init__(self, rules: Rules, token_set: Callable[[str, bool], str]) -> None:
        self._rules = rules
        self._token_set = token_set
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._terminals: dict[str, str] = {}
        self._names: dict[tuple[str, bool], str] = {}
        self._lines = ["start: rule0"]

    def write(self, parser_rules: Rules) -> str:
        for name, body in parser_rules.items():
            symbol = self._symbol(body, in_lexeme=False)
            self._lines.append(f"rule{self._numbers[name]}: {symbol}")
        return "\n".join(self._lines)

    def _symbol(self, expression: Expression, in_lexeme: bool) -> str:
        if isinstance(expression, Lexeme):
            return self._symbol(expression.expression, in_lexeme=True)
        if isinstance(expression, Literal):
            return json.dumps(expression.text)
        if isinstance(expression, CharacterClass):
            ranges = (f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in expression.ranges)
            return f"/[{''.join(ranges)}]/"
        if isinstance(expression, Token):
            return self._token_set(expression.source, expression.negated)
        if isinstance(expression, Reference):
            name = expression.name
            if not in_lexeme:
                return f"rule{self._numbers[name]}"
            if name not in self._terminals:
                self._terminals[name] = self._symbol(self._rules[name], in_lexeme=True)
            return self._terminals[name]

        parts = [self._symbol(part, in_lexeme) for part in children(expression)]
        if not isinstance(expression, Repetition):
            separator = " | " if isinstance(expression, Alternation) else " "
            return self._define(separator.join(parts), in_lexeme)
        if expression.high == 0:
            return '""'
        return self._define(f"{parts[0]}{{{expression.low},{expression.high or ''}}}", in_lexeme)

    def _define(self, body: str, in_lexeme: bool) -> str:
        key = (body, in_lexeme)
        if key not in self._names:
            self._names[key] = f"{'PART' if in_lexeme else 'part'}{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]
