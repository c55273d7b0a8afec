"""An `ArgumentParser` that reads a command line as vLLM's does."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from typing import Any

_KEY_OF_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)\.([\w.-]+)(?:=(.*))?", re.DOTALL)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Flags may have underscores for dashes, and `--flag.key value` sets a key of a flag's JSON."""

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        rewritten = self._with_keys_joined([self._respelled(word) for word in words[:end]])
        return super().parse_known_args(rewritten + words[end:], namespace)

    def _respelled(self, word: str) -> str:
        flag = re.split(r"[=.]", word, maxsplit=1)[0]
        if flag.startswith("--") and flag not in self._option_string_actions:
            for known in self._option_string_actions:
                if known.replace("_", "-") == flag.replace("_", "-"):
                    return known + word[len(flag) :]
        return word

    def _with_keys_joined(self, words: list[str]) -> list[str]:
        objects: dict[str, dict[str, Any]] = {}  # by flag
        flags: dict[str | None, str] = {}  # by dest, which several flags may share
        others = []
        remaining = iter(words)
        for word in remaining:
            match = _KEY_OF_FLAG.fullmatch(word)
            if not match or match[1] not in self._option_string_actions:
                others.append(word)
                continue
            text = next(remaining, None) if match[3] is None else match[3]
            if text is None:
                self.error(f"argument {word}: expected one argument")
            flag = flags.setdefault(self._dest_of(match[1]), match[1])
            *parents, key = match[2].replace("-", "_").split(".")
            inner = objects.setdefault(flag, {})
            for parent in parents:
                inner = inner.setdefault(parent, {})
                if not isinstance(inner, dict):
                    self.error(f"argument {word}: {parent} already has a value")
            inner[key] = _json_or_text(text)

        given_whole = {self._dest_of(word.partition("=")[0]) for word in others}
        for flag, value in objects.items():
            if self._dest_of(flag) in given_whole:
                self.error(f"argument {flag}: give either its JSON or its keys, not both")
            others.append(f"{flag}={json.dumps(value)}")
        return others

    def _dest_of(self, flag: str) -> str | None:
        action = self._option_string_actions.get(flag)
        return action.dest if action else None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
