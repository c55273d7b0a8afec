"""Refusing a Lark grammar whose rules chain so deeply that llguidance would overflow its stack."""

import re

MAX_RULE_DEPTH = 1500
"""A rule counts as one level, and so does a bracket. 8 MiB of stack hold about 2,500."""

_NAME = r"[A-Za-z_][\w-]*+"
_LARK_TOKEN = re.compile(
    rf"""
    ^[ \t]*+[?!]?(?P<head>{_NAME})(?=(?:::_)?[ \t]*+(?:\[[^\]\n]*+\])?[ \t]*+:(?!:))
    | "(?:\\.|[^"\\\n])*+" | (?://|\#).*+ | /(?:\\.|[^/\\\n])++/
    | (?P<name>{_NAME}) | (?P<open>[(\[]) | (?P<close>[)\]])
    """,
    re.MULTILINE | re.VERBOSE,
)


def check_rule_depth(lark: str, limit: int = MAX_RULE_DEPTH) -> None:
    """llguidance compiles a rule where it is first used, so this search goes in the same order."""
    uses = _uses(lark)
    seen = set()
    pending = [("start", 0)]
    while pending:
        name, depth = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        if depth > limit:
            raise ValueError(f"its rules use one another more than {limit} levels deep")
        pending += [(used, depth + levels) for used, levels in reversed(uses.get(name, []))]


def _uses(lark: str) -> dict[str, list[tuple[str, int]]]:
    """The names in each rule, and how many levels below it they are."""
    uses: dict[str, list[tuple[str, int]]] = {}
    current: list[tuple[str, int]] = []
    levels = 1
    for token in _LARK_TOKEN.finditer(lark):
        if token["head"]:
            current = uses.setdefault(token["head"], [])
            levels = 1
        elif token["name"]:
            current.append((token["name"], levels))
        elif token["open"]:
            levels += 1
        elif token["close"]:
            levels -= 1
    return uses
