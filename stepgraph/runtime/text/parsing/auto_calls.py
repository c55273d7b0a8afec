"""Finding the calls that a model chose to write, in its own format."""

from stepgraph.runtime.text.parsing.builder import MessageBuilder
from stepgraph.runtime.text.parsing.json_scanner import JsonScanner
from stepgraph.runtime.text.parsing.json_syntax import to_json
from stepgraph.runtime.text.parsing.tool_formats import ToolFormat
from stepgraph.runtime.text.parsing.tools import Tool


class AutoCallReader:
    """Owns the text of the call that is being written.

    A delta cannot be taken back, so a call is reported only once it is whole. One that is
    malformed or cut off becomes content.
    """

    def __init__(self, form: ToolFormat, tools: list[Tool], builder: MessageBuilder) -> None:
        self._format = form
        self._tools = tools
        self._builder = builder
        self._may_start_unmarked = bool(form.unmarked_start)
        self._start = ""  # the open call's marker, if it has one
        self._body: list[str] | None = None  # None outside a call
        self._scanner = JsonScanner()

    @property
    def in_string(self) -> bool:
        """Tags hold strings without quotes, so anywhere between a call's markers may be in one."""
        if self._format.syntax.is_json or not self._format.end:
            return self._scanner.in_string
        return self._body is not None

    def read(self, piece: str) -> None:
        """`piece` is from a `MarkerSplitter`."""
        form = self._format
        if piece in form.starts and not self._scanner.in_string:
            self._close()
            self._may_start_unmarked = False
            self._start = piece
            self._body = []
        elif self._body is None:
            self._read_outside(piece)
        elif piece == form.end and not self._scanner.in_string:
            self._close(piece)
        else:
            self._body.append(piece)
            if form.syntax.is_json:
                self._scanner.scan(piece)

    def finish(self) -> None:
        self._close()

    def _read_outside(self, piece: str) -> None:
        if piece in self._format.ignored:
            return
        if self._may_start_unmarked and not piece.isspace():
            self._may_start_unmarked = False
            if piece.lstrip().startswith(self._format.unmarked_start):
                self._body = []
                self.read(piece)
                return
        self._builder.add_content(piece)

    def _close(self, end: str = "") -> None:
        if self._body is None:
            return
        body = self._body
        self._body = None
        self._scanner = JsonScanner()
        try:
            calls, rest = self._parse("".join(body), end)
        except (ValueError, RecursionError):
            for piece in (self._start, *body, end):
                self._builder.add_content(piece)
            return
        for name, arguments in calls:
            self._builder.add_call(name, arguments)
        self._builder.add_content(rest)

    def _parse(self, body: str, end: str) -> tuple[list[tuple[str, str]], str]:
        if self._format.needs_end and not end:
            raise ValueError("it may be cut off")
        calls, rest = self._format.syntax.read(body, self._tools)
        if not self._start:
            names = {tool.name for tool in self._tools}
            if rest.strip() or any(call.name not in names for call in calls):
                raise ValueError("without a marker, this is an answer that looks like a call")
        for call in calls:
            call.name.encode()  # JSON can spell a lone surrogate
        return [(name, to_json(arguments)) for name, arguments in calls], rest
