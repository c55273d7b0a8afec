"""A page's parts, which html.py and markdown.py both write. Every string in them is plain text."""

from collections.abc import Sequence
from typing import NamedTuple


class Code(NamedTuple):
    text: str


class Link(NamedTuple):
    text: str
    target: str


class Share(NamedTuple):
    """A percentage, with a bar where it can be drawn."""

    fraction: float


class LineBreak(NamedTuple):
    pass


Span = str | Code | Link | Share | LineBreak
Text = list[Span]


class Heading(NamedTuple):
    level: int
    text: str


class Paragraph(NamedTuple):
    text: Text


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Text]]


class Diff(NamedTuple):
    removed: Sequence[str]
    added: Sequence[str]


class Listing(NamedTuple):
    """Code that is folded away in HTML. Markdown leaves it to the file that holds it too."""

    title: str
    code: str


Block = Heading | Paragraph | Table | Diff | Listing


def with_code(text: str) -> Text:
    """One of our own sentences, whose backticks mark code."""
    return [Code(part) if index % 2 else part for index, part in enumerate(text.split("`"))]
