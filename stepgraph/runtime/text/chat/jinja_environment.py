"""The Jinja environment that chat templates are written for, as transformers documents it."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template | None:
    """None if it has a tag or a filter that this environment lacks, such as `generation`."""
    environment = ImmutableSandboxedEnvironment(
        extensions=["jinja2.ext.loopcontrols"], lstrip_blocks=True, trim_blocks=True
    )
    environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError:
        return None


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape the characters of HTML, and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
