"""A page as one HTML file, which runs no script and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape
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

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --tint: #8882; --line: #8885 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 0 auto; padding: 0 1.5rem 4rem }
nav { position: sticky; top: 0; padding: .6rem 0; background: Canvas; border-bottom: 1px solid var(--line) }
nav a { margin-right: 1.5rem; white-space: nowrap }
h2 { margin-top: 2.5rem; scroll-margin-top: 3rem }
h3, h4 { margin: 1.6rem 0 .4rem }
code, pre { font: 13px/1.5 ui-monospace, monospace }
code { background: var(--tint); padding: 0 .25em; border-radius: 3px; overflow-wrap: anywhere }
pre { background: var(--tint); padding: .6rem; margin: .4rem 0; overflow-x: auto }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0 }
td:first-child:has(code, a) { width: 30%; overflow-wrap: anywhere }
td:first-child:nth-last-child(2):has(code, a) { width: 50% }
th, td:first-child:not(:has(code, a)) { white-space: nowrap }
tr { border-bottom: 1px solid var(--line) }
ins, del { display: block; text-decoration: none; white-space: pre-wrap; padding-left: 4ch; text-indent: -4ch }
ins { background: #2a43 }
del { background: #e443 }
summary { cursor: pointer; margin-top: .4rem }
meter { width: 5rem; margin-right: .4rem }
.share { white-space: nowrap }
</style>
"""  # noqa: E501


def to_html(blocks: Sequence[Block], title: str) -> str:
    sections = [x.text for x in blocks if isinstance(x, Heading) and x.level == 2]
    links = "".join(f'<a href="#{_anchor(x)}">{escape(x)}</a> ' for x in sections)
    body = "\n".join(map(_block, blocks))
    return f"{_HEAD}<title>{escape(title)}</title>\n<nav>{links}</nav>\n{body}\n</html>\n"


def _block(block: Block) -> str:
    match block:
        case Heading(level, text):
            anchor = f' id="{_anchor(text)}"' if level == 2 else ""
            return f"<h{level}{anchor}>{escape(text)}</h{level}>"
        case Paragraph(text):
            return f"<p>{_text(text)}</p>"
        case Table(columns, rows):
            lines = [_row("th", map(escape, columns)), *(_row("td", map(_text, x)) for x in rows)]
            return "<table>\n" + "\n".join(lines) + "\n</table>"
        case Diff(removed, added):
            lines = [f"<del>- {escape(line)}</del>" for line in removed]
            lines += [f"<ins>+ {escape(line)}</ins>" for line in added]
            return f"<pre>{''.join(lines)}</pre>"
    summary = f"<summary>{escape(block.title)}</summary>"
    return f"<details>{summary}<pre>{escape(block.code)}</pre></details>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def _text(spans: Iterable[Span]) -> str:
    return "".join(map(_span, spans))


def _span(span: Span) -> str:
    match span:
        case str():
            return escape(span)
        case Code(text):
            return f"<code>{escape(text)}</code>"
        case Link(text, target):
            return f'<a href="{quote(target)}">{escape(text)}</a>'
        case Share(fraction):
            return (
                f'<span class="share"><meter value="{fraction:.3f}"></meter>{fraction:.1%}</span>'
            )
    return "<br>"


def _anchor(heading: str) -> str:
    return quote(heading.lower().replace(" ", "-"))
