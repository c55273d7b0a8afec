"""The rows of a Parquet file."""

import contextlib
import functools
import itertools
import json
from collections.abc import Collection, Iterator
from typing import IO, TYPE_CHECKING, Any

from stepgraph.cli import database
from stepgraph.cli.inputs import columns
from stepgraph.cli.inputs.parquet_values import conversion_of
from stepgraph.cli.inputs.row import Row

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BATCH_ROWS = 256


@contextlib.contextmanager
def open_parquet(
    file: IO[bytes], prompt_columns: Collection[str]
) -> Iterator[tuple[Iterator[Row], int]]:
    """Gives the rows and their number."""
    path = database.path_of(file)
    table = f"read_parquet('{path}')"
    with database.connect() as connection:
        with _errors_as_value_errors():
            names = _column_names(connection, path)
            if not columns.has_prompt_column(names, prompt_columns):
                raise columns.no_prompt_column_error(names, prompt_columns)
            filled = " OR ".join(f"#{i + 1} IS NOT NULL" for i in range(len(names)))
            query = f"SELECT count(*) FROM {table} WHERE {filled}"
            total = connection.execute(query).fetchall()[0][0]
        yield _rows(connection, table, names), total


def _column_names(connection: "DuckDBPyConnection", path: str) -> list[str]:
    """From the schema, since a query would rename a repeated column or field without a word."""
    schema = connection.execute(f"SELECT name, num_children FROM parquet_schema('{path}')")
    nodes = iter(schema.fetchall())  # depth first, from the root

    def names_of_children(count: int | None) -> list[str]:
        names = []
        for name, children in itertools.islice(nodes, count or 0):
            names.append(name.strip())
            names_of_children(children)
        columns.check_unique(names)
        return names

    return names_of_children(next(nodes)[1])


def _rows(connection: "DuckDBPyConnection", table: str, names: list[str]) -> Iterator[Row]:
    with _errors_as_value_errors():
        conversions = [conversion_of(kind) for kind in connection.sql(f"FROM {table}").types]
        casts = ", ".join(f"CAST(#{i} AS {c.fetch_as})" for i, c in enumerate(conversions, 1))
        result = connection.execute(f"SELECT {casts} FROM {table}")
        records = itertools.chain.from_iterable(iter(lambda: result.fetchmany(_BATCH_ROWS), []))
        indices = itertools.count()
        for number, record in enumerate(records, 1):
            if all(value is None for value in record):
                continue
            values: dict[str, Any] = {
                name: conversion.to_json(value)
                for name, conversion, value in zip(names, conversions, record, strict=True)
            }
            parse = functools.partial(json.loads, json.dumps(values))  # a deep copy each time
            checksum = columns.checksum_of_cells(values)
            yield Row(next(indices), f"row {number}", checksum, False, parse)


@contextlib.contextmanager
def _errors_as_value_errors() -> Iterator[None]:
    import duckdb

    try:
        yield
    except duckdb.Error as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"the input cannot be read as Parquet: {cause}") from None
