"""KV connectors, which keep KV blocks in host memory or in a folder."""

import dataclasses
from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.cache import CacheArguments
from stepgraph.config.fields import argument_group, check_fields, documented, nested
from stepgraph.config.parallel import ParallelArguments

HOST_CONNECTOR = "OffloadingConnector"
FOLDER_CONNECTOR = "SharedStorageConnector"
_CONNECTOR_ALIASES = {"ExampleConnector": FOLDER_CONNECTOR}
_ROLES = {
    HOST_CONNECTOR: ("kv_both",),
    FOLDER_CONNECTOR: ("kv_both", "kv_producer", "kv_consumer"),
}
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    HOST_CONNECTOR: {"cpu_bytes_to_use": 4 * 2**30},
    FOLDER_CONNECTOR: {"shared_storage_path": None, "max_bytes": 16 * 2**30},
}


def _connector(name: str, value: Any) -> str:
    return checks.choice(name, _CONNECTOR_ALIASES.get(str(value), value), _DEFAULT_OPTIONS)


def _depends_on_connector(name: str, value: Any) -> Any:
    """`__post_init__` checks this field, once the connector is known."""
    return value


def _connector_options(connector: str, value: Any) -> dict[str, Any]:
    """All of a connector's options: those given, checked, and the defaults of the rest."""
    defaults = _DEFAULT_OPTIONS[connector]
    given = checks.mapping("kv_connector_extra_config", value)
    unknown = [key for key in given if key not in defaults]
    if unknown:
        nearest = checks.nearest(unknown[0], defaults)
        raise ValueError(f"{connector} has no option {unknown[0]!r}; {nearest}")
    options: dict[str, Any] = {}
    for key, option in (defaults | given).items():
        if key.endswith("path"):
            options[key] = checks.path(key, option)
        else:  # a size in bytes, which may be written as 1e9
            options[key] = int(checks.number(key, option, 1))
    return options


@documented
@dataclasses.dataclass(kw_only=True)
class KVTransferConfig:
    """Where KV blocks are kept beside the cache. docs/training.md explains the connectors."""

    kv_connector: Annotated[
        str | None,
        _connector,
        "'OffloadingConnector' for host memory, or 'SharedStorageConnector' for a folder.",
    ] = None
    kv_role: Annotated[
        str,
        _depends_on_connector,
        "With a folder, 'kv_producer' only stores blocks, and 'kv_consumer' only loads them.",
    ] = "kv_both"
    kv_connector_extra_config: Annotated[
        dict[str, Any],
        _depends_on_connector,
        "'cpu_bytes_to_use' for host memory; 'shared_storage_path', 'max_bytes' for a folder.",
    ] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self)
        connector = _connector("kv_connector", self.kv_connector)  # refuses None too
        checks.choice(f"kv_role of {connector}", self.kv_role, _ROLES[connector])
        self.kv_connector_extra_config = _connector_options(
            connector, self.kv_connector_extra_config
        )


@argument_group
class KVTransferArguments:
    """KV transfer"""

    kv_transfer_config: Annotated[
        KVTransferConfig | None,
        nested(KVTransferConfig),
        "Keeps KV blocks outside the cache too: a KVTransferConfig, or a dict of its fields.",
    ] = None


def check_kv_transfer(cache: CacheArguments, parallel: ParallelArguments) -> None:
    """What an engine with a KV connector needs of its other arguments."""
    if parallel.ranks_per_replica > 1 or parallel.replicas_share_experts:
        raise ValueError("a KV connector needs the whole model in each rank")
    if not cache.enable_prefix_caching:
        raise ValueError("a KV connector finds blocks by prefix; leave prefix caching on")
