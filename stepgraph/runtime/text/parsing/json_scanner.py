"""Following the strings and brackets of JSON that arrives in pieces."""

import re

_SIGNIFICANT = re.compile(r'["\\{}\[\]]')


class JsonScanner:
    """Owns whether the text so far ends inside a string."""

    def __init__(self) -> None:
        self.in_string = False
        self._escaped_index = -1  # in the next piece, of a character that follows a backslash

    def scan(self, text: str) -> list[int]:
        """The indices of this piece's brackets that are outside strings."""
        brackets = []
        for match in _SIGNIFICANT.finditer(text):
            if match.start() == self._escaped_index:
                continue
            if match[0] == '"':
                self.in_string = not self.in_string
            elif match[0] == "\\":
                if self.in_string:
                    self._escaped_index = match.end()
            elif not self.in_string:
                brackets.append(match.start())
        self._escaped_index -= len(text)
        return brackets
