"""Reading a structural tag into an automaton whose edges are fixed text, free text and values.

A tag's formats do not recurse, so a finite automaton describes it. There it is easy to see what
may follow some free text, which the lexer must know in order to end that text.
"""

import functools
import json
from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks
from stepgraph.runtime.sampling.grammars.schema import parse_json
from stepgraph.runtime.sampling.grammars.vocabulary import Vocabulary

MAX_FORMATS = 10_000
MAX_STRINGS = 100
"""In a list of triggers, excludes or ends."""
START = 0
FINAL = 1


@dataclass(frozen=True)
class FixedText:
    text: str


@dataclass(frozen=True)
class FreeText:
    excludes: tuple[str, ...]


@dataclass(frozen=True)
class Pattern:
    regex: str


@dataclass(frozen=True)
class JsonValue:
    schema: str


Label = FixedText | FreeText | Pattern | JsonValue

_REQUIRED = object()
_COUNTS = {"at_least_one": False, "stop_after_first": False}
_FIELDS: dict[str, dict[str, Any]] = {
    "any_text": {"excludes": []},
    "const_string": {"value": _REQUIRED},
    "json_schema": {"json_schema": _REQUIRED},
    "optional": {"content": _REQUIRED},
    "or": {"elements": _REQUIRED},
    "plus": {"content": _REQUIRED},
    "regex": {"pattern": _REQUIRED},
    "sequence": {"elements": _REQUIRED},
    "star": {"content": _REQUIRED},
    "tag": {"begin": _REQUIRED, "content": _REQUIRED, "end": _REQUIRED},
    "tags_with_separator": {"tags": _REQUIRED, "separator": _REQUIRED, **_COUNTS},
    "triggered_tags": {"triggers": _REQUIRED, "tags": _REQUIRED, "excludes": [], **_COUNTS},
}
"""The fields of each type of format, with their defaults."""
_UNSUPPORTED_FIELDS: dict[str, dict[str, Any]] = {
    "any_text": {"max_tokens": None, "max_chars": None},
    "json_schema": {
        "style": "json",
        "any_order": False,
        "max_whitespace_cnt": None,
        "excludes": [],
    },
}
"""xgrammar's classes write these out. Each is accepted at its default only."""


class TagAutomaton:
    """Owns the states and edges of one structural tag. An output is a path from START to FINAL."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.edges: list[list[tuple[Label | None, int]]] = [[], []]
        """For each state, labels and the states that they lead to. None matches no text."""
        self._num_formats = 0
        self._connect(self._format(_root_format(parse_json(text)), START), FINAL)

    @functools.cached_property
    def has_free_text(self) -> bool:
        return any(isinstance(label, FreeText) for edges in self.edges for label, _ in edges)

    @functools.cached_property
    def required_text(self) -> str:
        """Its fixed texts and regexes, one on each line. Schemas and excludes are left out."""
        labels = [label for edges in self.edges for label, _ in edges]
        lines = [label.text for label in labels if isinstance(label, FixedText)]
        return "\n".join(lines + [label.regex for label in labels if isinstance(label, Pattern)])

    def following(self, state: int) -> tuple[list[tuple[Label, int]], bool]:
        """The edges that can match the next text, and whether the output may end instead."""
        found = []
        seen = {state}
        pending = [state]
        while pending:
            for label, target in self.edges[pending.pop()]:
                if label:
                    found.append((label, target))
                elif target not in seen:
                    seen.add(target)
                    pending.append(target)
        return found, FINAL in seen

    def may_end_at(self, state: int) -> bool:
        """Unlike `following`, this looks past free text, which may be empty."""
        edges, may_end = self.following(state)
        after_text = [target for label, target in edges if isinstance(label, FreeText)]
        return may_end or any(self.following(target)[1] for target in after_text)

    def _add(self, source: int, label: Label | None = None) -> int:
        """A new state, with an edge to it."""
        self.edges.append([])
        target = len(self.edges) - 1
        self.edges[source].append((None if label == FixedText("") else label, target))
        return target

    def _connect(self, source: int, target: int) -> None:
        self.edges[source].append((None, target))

    def _join(self, states: list[int]) -> int:
        joined = self._add(states[0])
        for state in states[1:]:
            self._connect(state, joined)
        return joined

    def _format(self, value: Any, start: int) -> int:
        """Add a format's edges, none of which leads to `start`, and return the state after it."""
        kind, fields = self._read(value)
        if kind == "const_string":
            return self._add(start, FixedText(checks.text("value", fields["value"])))
        if kind == "any_text":
            return self._add(start, FreeText(_strings("excludes", fields["excludes"])))
        if kind == "regex":
            regex = checks.text("pattern", fields["pattern"])
            return self._add(start, Pattern(regex) if regex else None)
        if kind == "json_schema":
            schema = fields["json_schema"]
            text = schema if isinstance(schema, str) else json.dumps(schema)
            return self._add(start, JsonValue(text))
        if kind == "sequence":
            for element in _entries("elements", fields["elements"]):
                start = self._format(element, start)
            return start
        if kind == "or":
            elements = _entries("elements", fields["elements"])
            return self._join([self._format(element, start) for element in elements])
        if kind == "tag":
            return self._tag(fields, start)
        if kind == "triggered_tags":
            return self._triggered_tags(fields, start)
        if kind == "tags_with_separator":
            return self._tags_with_separator(fields, start)
        first = self._add(start)
        last = self._format(fields["content"], first)
        end = self._join([last] if kind == "plus" else [start, last])
        if kind != "optional":
            self._connect(last, first)
        return end

    def _tag(self, fields: dict[str, Any], start: int, written: str = "") -> int:
        """`written` is the part of `begin` that comes before `start`."""
        begun = self._add(start, FixedText(fields["begin"].removeprefix(written)))
        filled = self._format(fields["content"], begun)
        ends = fields["end"] if isinstance(fields["end"], list) else [fields["end"]]
        texts = [checks.text("end", end) for end in _entries("end", ends, MAX_STRINGS)]
        return self._join([self._add(filled, FixedText(text)) for text in texts])

    def _triggered_tags(self, fields: dict[str, Any], start: int) -> int:
        triggers = _strings("triggers", _entries("triggers", fields["triggers"]))
        tags_by_trigger: dict[str, list[dict[str, Any]]] = {}
        for tag in self._tags(fields):
            trigger = min(filter(tag["begin"].startswith, triggers), key=len, default=None)
            if trigger is None:
                raise ValueError(f"begin={tag['begin']!r} starts with none of the triggers")
            trigger = self._vocabulary.prefix_of_whole_tokens(tag["begin"], len(trigger))
            tags_by_trigger.setdefault(trigger, []).append(tag)
        free_text = FreeText((*_strings("excludes", fields["excludes"]), *triggers))

        # With `at_least_one` no text comes before the first tag, as in xgrammar.
        before_tag = self._add(start, None if fields["at_least_one"] else free_text)
        ends = []
        for trigger, tags in tags_by_trigger.items():
            triggered = self._add(before_tag, FixedText(trigger))
            ends += [self._tag(tag, triggered, trigger) for tag in tags]
        last = self._join(ends)
        if not fields["stop_after_first"]:
            last = self._add(last, free_text)
            self._connect(last, before_tag)
        return self._join([last] if fields["at_least_one"] else [last, before_tag])

    def _tags_with_separator(self, fields: dict[str, Any], start: int) -> int:
        separator = FixedText(checks.text("separator", fields["separator"]))
        before_tag = self._add(start)
        after_tag = self._join([self._tag(tag, before_tag) for tag in self._tags(fields)])
        if not fields["stop_after_first"]:
            self._connect(self._add(after_tag, separator), before_tag)
        return self._join([after_tag] if fields["at_least_one"] else [after_tag, start])

    def _tags(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        tags = []
        for value in _entries("tags", fields["tags"]):
            kind, tag = self._read({"type": "tag"} | checks.mapping("an entry of tags", value))
            checks.choice("the type of an entry of tags", kind, ["tag"])
            tags.append(tag)
        return tags

    def _read(self, value: Any) -> tuple[str, dict[str, Any]]:
        """A format's type and its fields."""
        self._num_formats += 1
        if self._num_formats > MAX_FORMATS:
            raise ValueError(f"it has more than {MAX_FORMATS} formats")
        given = checks.mapping("a format", value)
        kind = checks.choice("a format's type", given.pop("type", None), _FIELDS)
        for name, default in _UNSUPPORTED_FIELDS.get(kind, {}).items():
            if (asked := given.pop(name, default)) != default:
                raise ValueError(f"{name}={asked!r} of {kind} is not supported")
        fields = _with_defaults(kind, given, _FIELDS[kind])
        for name in _COUNTS.keys() & fields.keys():
            checks.flag(name, fields[name])
        if kind == "tag":
            checks.text("begin", fields["begin"])
        return kind, fields


def _root_format(value: Any) -> Any:
    """The form with `structures` and `triggers` is a `triggered_tags` of schemas."""
    given = checks.mapping("a structural tag", value)
    checks.choice("its type", given.pop("type", "structural_tag"), ["structural_tag"])
    if given.keys().isdisjoint(("structures", "triggers")):
        return _with_defaults("it", given, {"format": _REQUIRED})["format"]
    fields = _with_defaults("it", given, dict.fromkeys(("structures", "triggers"), _REQUIRED))
    known = dict.fromkeys(("begin", "schema", "end"), _REQUIRED)
    tags = []
    for structure in _entries("structures", fields["structures"]):
        tag = _with_defaults("a structure", checks.mapping("a structure", structure), known)
        tag["content"] = {"type": "json_schema", "json_schema": tag.pop("schema")}
        tags.append(tag)
    return {"type": "triggered_tags", "triggers": fields["triggers"], "tags": tags}


def _with_defaults(subject: str, given: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in known:
            raise ValueError(f"{subject} has no field {name!r}; {checks.nearest(name, known)}")
    fields = known | given
    for name, value in fields.items():
        if value is _REQUIRED:
            raise ValueError(f"{subject} needs the field {name!r}")
    return fields


def _entries(name: str, value: Any, limit: int = MAX_FORMATS) -> list[Any]:
    entries = checks.listed(name, value, limit)
    if not entries:
        raise ValueError(f"{name} is empty")
    return entries


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = checks.listed(name, value, MAX_STRINGS)
    if not all(checks.text(f"an entry of {name}", string) for string in strings):
        raise ValueError(f"{name} holds an empty string")
    return tuple(strings)
