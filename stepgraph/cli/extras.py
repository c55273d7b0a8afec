"""Commands whose libraries an extra installs."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Around an import: a missing library becomes a message that says how to get it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ValueError(
            f"this command needs {error.name}; install stepgraph with its {extra} extra: "
            f"pip install '.[{extra}]'"
        ) from None
