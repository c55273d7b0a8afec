"""Translating a structural tag's automaton to llguidance's Lark.

Each state is a rule for the text that leads to it. So the rules are left-recursive, which an Earley
parser handles in constant time for each step.
"""

import itertools
import json
from collections.abc import Callable

from stepgraph.runtime.sampling.grammars.rule_depth import check_rule_depth
from stepgraph.runtime.sampling.grammars.structural_tag import (
    FINAL,
    START,
    FixedText,
    FreeText,
    JsonValue,
    Label,
    Pattern,
    TagAutomaton,
)
from stepgraph.runtime.sampling.grammars.vocabulary import Vocabulary

MAX_ENDINGS = 1000
"""Of free texts and patterns, summed. Each is a lexeme that the lexer may have to follow."""
_MAX_RULE_DEPTH = 600
"""Leaves room on llguidance's stack for the deepest schema."""
_ANY = "/(?s:.*)/"

_Pieces = list[str | int]
"""Text, cut at special tokens, which are ids."""


def structural_tag_to_lark(
    automaton: TagAutomaton,
    vocabulary: Vocabulary,
    schema_to_lark: Callable[[str], str],
    regex_to_lark: Callable[[str], str],
) -> str:
    """The two functions give a grammar of one `start` rule."""
    lark = _LarkWriter(automaton, vocabulary, schema_to_lark, regex_to_lark).write()
    try:
        check_rule_depth(lark, _MAX_RULE_DEPTH)
    except ValueError:
        raise ValueError("too many of its formats follow one another") from None
    return lark


class _LarkWriter:
    """Owns the rules written so far."""

    def __init__(
        self,
        automaton: TagAutomaton,
        vocabulary: Vocabulary,
        schema_to_lark: Callable[[str], str],
        regex_to_lark: Callable[[str], str],
    ) -> None:
        self._automaton = automaton
        self._vocabulary = vocabulary
        self._schema_to_lark = schema_to_lark
        self._regex_to_lark = regex_to_lark
        self._rules: dict[str, list[str]] = {f"state{START}": ['""']}
        self._definitions: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._pending = [START]
        self._num_endings = 0

    def write(self) -> str:
        while self._pending:
            state = self._pending.pop()
            for label, target in self._automaton.edges[state]:
                self._edge(f"state{state}", label, target)
        rules = [f"{name}: {' | '.join(dict.fromkeys(x))}" for name, x in self._rules.items()]
        return "\n".join([f"start: state{FINAL}", *rules, *self._lines])

    def _edge(self, source: str, label: Label | None, target: int) -> None:
        if isinstance(label, FixedText):
            self._reach(target, source, self._vocabulary.split_at_special_tokens(label.text))
        elif isinstance(label, JsonValue):
            key = ("schema", label.schema)
            if key not in self._definitions:
                body = _start_rule(self._schema_to_lark(label.schema))
                self._definitions[key] = self._define("json", body)
            self._reach(target, f"{source} {self._definitions[key]}", [])
        elif isinstance(label, Pattern):
            self._pattern(source, label, target)
        elif isinstance(label, FreeText):
            self._free_text(source, label, target)
        else:
            self._reach(target, source, [])

    def _reach(self, target: int, before: str, pieces: _Pieces) -> None:
        """Let the symbols `before`, and then `pieces`, lead to a state."""
        for index, piece in enumerate(pieces):
            if piece in self._vocabulary.eos_ids:
                if index + 1 < len(pieces) or not self._automaton.may_end_at(target):
                    raise ValueError("it has an EOS token where the output cannot end")
                pieces = pieces[:-1]
                target = FINAL  # EOS is allowed wherever a grammar is whole
        name = f"state{target}"
        if name not in self._rules:
            self._pending.append(target)
        symbols = [json.dumps(x) if isinstance(x, str) else f"<[{x}]>" for x in pieces]
        self._rules.setdefault(name, []).append(" ".join([before, *symbols]))

    def _pattern(self, source: str, label: Pattern, target: int) -> None:
        lexeme = self._define("TEXT", _start_rule(self._regex_to_lark(label.regex)))
        following, may_end = self._following(target)
        if may_end:
            self._reach(FINAL, f"{source} {lexeme}", [])
        for other, state in following:
            if isinstance(other, FixedText):
                pieces = self._vocabulary.split_at_special_tokens(other.text)
                self._end_lexeme(source, lexeme, pieces, state)
            elif isinstance(other, JsonValue):
                self._edge(f"{source} {lexeme}", other, state)
            else:
                raise ValueError("a regex cannot be followed by free text or by another regex")

    def _free_text(self, source: str, label: FreeText, target: int) -> None:
        """Runs of ordinary text with special tokens between them, which no lexeme can hold."""
        following, may_end = self._following(target)
        endings = []
        for other, state in following:
            if not isinstance(other, FixedText):
                raise ValueError(
                    "free text must be followed by fixed text, such as a tag's end, or by nothing"
                )
            endings.append((other.text, state))
        banned = list(dict.fromkeys([*label.excludes, *(text for text, _ in endings)]))
        lexeme, lexemes_after, other_tokens = self._free_lexemes(banned, endings)

        name = f"text{len(self._rules)}"
        self._rules[name] = []  # for all of the free text
        self._rules[f"{name}_start"] = [source]
        if other_tokens:
            self._rules[f"{name}_start"].append(f"{name} {_any_token(other_tokens)}")
        runs = [(f"{name}_start", lexeme)]
        runs += [(f"{name} <[{token}]>", x) for token, x in lexemes_after.items()]
        self._rules[name] += [f"{before} {x}?" for before, x in runs]
        if may_end:
            self._reach(FINAL, name, [])
        for pieces, state in self._cut_endings(endings):
            if isinstance(pieces[0], int):
                self._reach(state, name, pieces)
            else:
                for before, x in runs:
                    self._end_lexeme(before, x, pieces, state)

    def _free_lexemes(
        self, banned: list[str], endings: list[tuple[str, int]]
    ) -> tuple[str, dict[int, str], list[int]]:
        """The lexeme of a run, those after tokens that start a banned string, and the other tokens.

        Of a string that starts with a token and text, that text is banned after the token. Of any
        other, its first special token is banned.
        """
        banned_tokens = set(self._vocabulary.eos_ids)
        banned_after: dict[int, list[str]] = {}
        spelled = []
        ending_texts = {text for text, _ in endings}
        for text in banned:
            pieces = self._vocabulary.split_at_special_tokens(text)
            tokens = [piece for piece in pieces if isinstance(piece, int)]
            if tokens or text not in ending_texts:  # else its lazy lexeme ends the run
                spelled.append(text)
            if tokens and len(pieces) > 1 and isinstance(pieces[1], str):
                banned_after.setdefault(tokens[0], []).append(pieces[1])
            else:
                banned_tokens.update(tokens[:1])
        without = f" & ~({_ANY} {_any_of(spelled)} {_ANY})" if spelled else ""
        lexeme = self._define("TEXT", _ANY + without)
        lexemes_after = {
            token: self._define("TEXT", f"{lexeme} & ~({_any_of(texts)} {_ANY})")
            for token, texts in banned_after.items()
            if token not in banned_tokens
        }
        others = {
            token
            for spelling, token in self._vocabulary.special_ids.items()
            if not any(text in spelling for text in banned)
        }
        return lexeme, lexemes_after, sorted(others - banned_tokens - banned_after.keys())

    def _cut_endings(self, endings: list[tuple[str, int]]) -> list[tuple[_Pieces, int]]:
        """As pieces. One that starts with a shorter ending is cut there, where the text ends."""
        split = [(self._vocabulary.split_at_special_tokens(x), state) for x, state in endings]
        plain = [x[0] for x, _ in split if len(x) == 1 and isinstance(x[0], str)]
        for pieces, _ in split:
            first = pieces[0]
            if not isinstance(first, str):
                continue
            head = min(filter(first.startswith, plain), key=len, default=first)
            if inner := next((text for text in plain if text in head and text != head), None):
                raise ValueError(f"{first!r} can never end free text, since it holds {inner!r}")
            pieces[:1] = filter(None, [head, first.removeprefix(head)])
        return split

    def _end_lexeme(self, before: str, lexeme: str, pieces: _Pieces, target: int) -> None:
        """Join `lexeme` to the text that follows it, which a greedy lexer would run past."""
        first, *rest = pieces
        if isinstance(first, int):
            self._reach(target, f"{before} {lexeme}", pieces)
            return
        # A special token ends a lexeme by itself, so the text before one may occur earlier too.
        kind = "TEXT" if rest and isinstance(rest[0], int) else "lazy"
        joined = self._define(kind, f"{lexeme} {json.dumps(first)}")
        self._reach(target, f"{before} {joined}", rest)

    def _following(self, state: int) -> tuple[list[tuple[Label, int]], bool]:
        following, may_end = self._automaton.following(state)
        self._num_endings += len(following)
        if self._num_endings > MAX_ENDINGS:
            raise ValueError(f"its free texts and regexes have more than {MAX_ENDINGS} endings")
        return following, may_end

    def _define(self, kind: str, body: str) -> str:
        if (kind, body) not in self._definitions:
            name = f"{kind}{len(self._lines)}"
            self._definitions[kind, body] = name
            self._lines.append(f"{name}{'[lazy]' if kind == 'lazy' else ''}: {body}")
        return self._definitions[kind, body]


def _start_rule(lark: str) -> str:
    return lark.strip().removeprefix("start:").strip()


def _any_token(ids: list[int]) -> str:
    """The sorted `ids` as ranges, since a vocabulary may reserve thousands of special tokens."""
    ranges = []
    for _, pairs in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
        run = [token for _, token in pairs]
        ranges.append(f"{run[0]}-{run[-1]}")
    return f"<[{','.join(ranges)}]>"


def _any_of(texts: list[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"
