"""What all tables share: the rules for column names, and a row's checksum."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from stepgraph.cli.inputs.row import checksum_of


def has_prompt_column(names: Sequence[str], prompt_columns: Collection[str]) -> bool:
    return not prompt_columns or any(name.strip().lower() in prompt_columns for name in names)


def no_prompt_column_error(names: Sequence[str], prompt_columns: Collection[str]) -> ValueError:
    found = ", ".join(repr(name.strip()[:60]) for name in names)
    wanted = " or ".join(map(repr, sorted(prompt_columns)))
    return ValueError(
        f"the input has no column named {wanted}; its columns are {found}."
        " --column picks the prompt's column, and --template builds the prompt from columns"
    )


def check_unique(names: Sequence[str]) -> None:
    seen: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        first = seen.setdefault(name.lower(), number)
        if name and first != number:
            raise ValueError(f"columns {first} and {number} are both named {name!r}; rename one")


def checksum_of_cells(cells: dict[str, Any]) -> int:
    """The same for any order of the columns, letter case of their names, and empty cells."""
    values = {name.lower(): value for name, value in cells.items() if value is not None}
    return checksum_of(json.dumps(values, sort_keys=True))
