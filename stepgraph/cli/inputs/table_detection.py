"""Telling a table from text when the file's name does not say. It does not load DuckDB."""

import csv
import re
from collections.abc import Collection, Sequence

from stepgraph.cli.inputs.columns import has_prompt_column

_SEPARATORS = ",;\t|"
_COLUMN_NAME = re.compile(r"[^\W\d][\w.()/#%-]*( [\w.()/#%-]+){0,2}(?<!\.)")
_LINE_CHARACTERS = 2**12


def is_table(lines: Sequence[str], prompt_columns: Collection[str]) -> bool:
    """Whether `lines` start a table with a prompt column. Raises ValueError if they might."""
    if lines[0].strip().strip('"').lower() in prompt_columns:
        return True
    lines = [line[:_LINE_CHARACTERS] for line in lines]
    suspect = None
    for position, line in enumerate(lines):
        for separator in filter(line.__contains__, _SEPARATORS):
            header, *rows = csv.reader(lines[position:], delimiter=separator)
            names = [name for cell in header if (name := cell.strip())]
            if len(header) < 2 or not names:
                continue
            is_first = position == 0
            is_spaced = any(cell.startswith(" ") for cell in header)  # as prose is
            are_names = all(map(_COLUMN_NAME.fullmatch, names))
            as_wide = sum(len(row) == len(header) for row in rows)
            most_are_as_wide = as_wide > len(rows) / 2
            if prompt_columns and has_prompt_column(names, prompt_columns):
                if is_first and (are_names or not is_spaced):
                    return True
                if are_names and not is_spaced and most_are_as_wide and as_wide > 1:
                    return True
                is_suspect = most_are_as_wide
            elif is_spaced:
                are_words = are_names and not any(" " in name for name in names)
                is_suspect = is_first and are_words and as_wide == len(rows) > 1
            elif is_first:
                # Chinese prose has no spaces, and a survey's header has whole questions.
                starts_with_name = names[0].isascii() and _COLUMN_NAME.fullmatch(names[0])
                is_suspect = (are_names or bool(starts_with_name)) and most_are_as_wide
                is_suspect |= are_names and line.isascii() and not rows
            else:
                is_suspect = are_names and most_are_as_wide and as_wide > 1
            if is_suspect:
                suspect = suspect or line
    if suspect:
        raise ValueError(
            f"the input may be a table with the header {suspect[:200]!r}; pass --format csv, with"
            " --column or --template for the prompt, or --format text for a prompt on each line"
        )
    return False
