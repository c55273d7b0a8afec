"""A page as GitHub's Markdown."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from stepgraph.compile.dumps.document import (
    Block,
    Code,
    Diff,
    Heading,
    Link,
    Paragraph,
    Share,
    Span,
    Table,
)

_MARKUP = re.compile(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"


def _block(block: Block) -> str:
    match block:
        case Heading(level, text):
            return f"{'#' * level} {_span(text)}"
        case Paragraph(text):
            return _text(text)
        case Table(columns, rows):
            lines = [_row(columns), _row(["---"] * len(columns))]
            return "\n".join(lines + [_row(map(_text, row)) for row in rows])
        case Diff(removed, added):
            code = "\n".join([*(f"- {x}" for x in removed), *(f"+ {x}" for x in added)])
            fence = "``" + _backticks_around(code)
            return f"{fence}diff\n{code}\n{fence}"
    return ""


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _text(spans: Iterable[Span]) -> str:
    return "".join(map(_span, spans))


def _span(span: Span) -> str:
    match span:
        case str():
            return _MARKUP.sub(r"\\\g<0>", _one_line(span))
        case Code(text):
            ticks = _backticks_around(text)
            padding = " " if "`" in text else ""
            return f"{ticks}{padding}{_one_line(text) or ' '}{padding}{ticks}"
        case Link(text, target):
            return f"[{_span(text)}]({quote(target)})"
        case Share(fraction):
            return f"{fraction:.1%}"
    return "<br>"


def _one_line(text: str) -> str:
    return re.sub(r"[\r\n]+", " ", text)


def _backticks_around(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
