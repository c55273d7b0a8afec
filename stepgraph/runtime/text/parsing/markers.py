"""Finding markers, such as "<think>", in a text that arrives in pieces."""

import re
from collections.abc import Collection


class Markers:
    """A set of markers, compiled for searching. Streams share it."""

    def __init__(self, texts: Collection[str]) -> None:
        longest_first = sorted(texts, key=len, reverse=True)
        first_characters = "".join({text[0] for text in texts})
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))
        self.first_character = re.compile(f"[{re.escape(first_characters)}]")
        self._prefixes = {text[:length] for text in texts for length in range(1, len(text))}
        self._max_length = len(longest_first[0])

    def partial_start(self, text: str, start: int) -> int:
        """From `start` on, where the rest of `text` could grow into a marker, or else its end."""
        start = max(start, len(text) - self._max_length + 1)
        for match in self.first_character.finditer(text, start):
            if text[match.start() :] in self._prefixes:
                return match.start()
        return len(text)


class MarkerSplitter:
    """Owns the end of one stream's text, for as long as that may be the start of a marker."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._held = ""

    def split(self, text: str, is_last: bool) -> list[str]:
        """Each piece is either a whole marker, or has no part of one. None is empty."""
        markers = self._markers
        text = self._held + text
        if not markers.first_character.search(text):
            return [text] if text else []

        pieces: list[str] = []
        position = 0
        limit = len(text) if is_last else markers.partial_start(text, 0)
        for match in markers.pattern.finditer(text):
            if match.start() >= limit:
                break
            pieces += text[position : match.start()], match[0]
            position = match.end()
            if position > limit:  # what looked like a start was the end of this marker
                limit = markers.partial_start(text, position)
        pieces.append(text[position:limit])
        self._held = text[limit:]
        return [piece for piece in pieces if piece]
