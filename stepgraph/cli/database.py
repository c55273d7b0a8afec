"""DuckDB, set up to read and write open files, and nothing else."""

from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def connect() -> "DuckDBPyConnection":
    import duckdb  # here, so that text jobs and --help do not load it

    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,  # it would grow with the file
            "temp_directory": "",  # else .tmp in the user's folder
            "threads": 1,  # more would each hold row groups
        }
    )
    connection.execute("SET enable_progress_bar = false")
    connection.execute("SET TimeZone = 'UTC'")  # so that checksums are the same on every host
    return connection


def path_of(file: IO[bytes]) -> str:
    """DuckDB would take the file's own name as a glob, a URL or Hive partitions."""
    return f"/dev/fd/{file.fileno()}"
