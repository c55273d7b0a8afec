"""Turning `oneOf` into `anyOf`, where no output can match two of its branches."""

import itertools
from dataclasses import dataclass
from typing import Any

from stepgraph.runtime.sampling.grammars.schema_document import (
    Schema,
    SchemaDocument,
    json_identity,
)

_MAX_COMPARED = 500
"""The limit on a union's alternatives, since they are compared in pairs."""


@dataclass(frozen=True)
class _Alternative:
    """What tells one alternative of a branch from those of other branches."""

    branch: int
    schema: Any
    types: set[str] | None
    values: set[Any] | None
    tags: dict[str, set[Any]]  # the properties that have only a few values


def tags_to_require(union: Schema, document: SchemaDocument) -> list[tuple[Schema, str]] | None:
    """The (object, property) pairs that make the branches disjoint once they are required.

    None if that cannot be shown. pydantic leaves a tag that has a default optional, but it
    needs the tag to read the output back.
    """
    branches = union["oneOf"]
    values = [_identities(branch, document) for branch in branches]
    listed = [value for some in values for value in some or ()]
    if None not in values and len(listed) == len(set(listed)):
        return []

    alternatives = [
        _describe(index, schema, union, document)
        for index, branch in enumerate(branches)
        for schema in document.alternatives(branch)
    ]
    if len(alternatives) > _MAX_COMPARED:
        return None
    discriminator = union.get("discriminator")
    named = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    needed = {}
    for left, right in itertools.combinations(alternatives, 2):
        if left.branch == right.branch:
            continue
        if _disjoint(left.types, right.types) or _disjoint(left.values, right.values):
            continue
        tags = [name for name in left.tags if _disjoint(left.tags[name], right.tags.get(name))]
        if not tags:
            return None
        tag = named if named in tags else tags[0]
        needed[id(left.schema), tag] = (left.schema, tag)
        needed[id(right.schema), tag] = (right.schema, tag)
    return list(needed.values())


def _describe(branch: int, schema: Any, union: Schema, document: SchemaDocument) -> _Alternative:
    keywords = schema if isinstance(schema, dict) else {}
    stated = keywords.get("type", union.get("type"))
    types = None
    if stated is not None:
        names = stated if isinstance(stated, list) else [stated]
        types = {"number" if name == "integer" else name for name in names}
    tags = {}
    if types == {"object"}:
        for name, value in keywords.get("properties", {}).items():
            if values := _identities(value, document):
                tags[name] = values
    return _Alternative(branch, schema, types, _identities(schema, document), tags)


def _identities(schema: Any, document: SchemaDocument) -> set[Any] | None:
    values = document.finite_values(schema)
    return None if values is None else set(map(json_identity, values))


def _disjoint(left: set[Any] | None, right: set[Any] | None) -> bool:
    return left is not None and right is not None and left.isdisjoint(right)
