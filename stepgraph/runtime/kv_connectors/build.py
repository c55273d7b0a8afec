"""Wiring a KV connector."""

from pathlib import Path

from stepgraph.config.kv_transfer import HOST_CONNECTOR, KVTransferConfig
from stepgraph.runtime.builder import BuildContext, DeviceResources, FeatureBuilder
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.kv_connectors.connector import Connector
from stepgraph.runtime.kv_connectors.folder import FolderConnector
from stepgraph.runtime.kv_connectors.host import HostConnector
from stepgraph.runtime.kv_connectors.key import ConnectorKey
from stepgraph.runtime.kv_connectors.transfer import KVTransfer
from stepgraph.runtime.runner.memory_budget import gib, host_memory


class KVConnectorBuilder(FeatureBuilder):
    @classmethod
    def is_enabled(cls, context: BuildContext) -> bool:
        return context.config.kv_transfer_config is not None

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        context.wiring.single_group_reason = "a KV connector stores whole blocks"

    def inspect_model(self, resources: DeviceResources) -> None:
        """The key hashes a user's forward, which must not show other features' hooks."""
        context = self.context
        asked = context.config.kv_transfer_config
        assert asked
        connector = _make_connector(asked, resources.cache)
        context.cleanup.callback(connector.close)
        key = ConnectorKey(
            context.config,
            context.plan,
            resources.weight_updater,
            context.wiring.draft,
            resources.buffers,
        )
        self._transfer = KVTransfer(connector, resources.cache, key.digest, asked.kv_role)
        context.wiring.kv_connector = self._transfer

    def make_features(self, resources: DeviceResources) -> list[Feature]:
        return [self._transfer]


def _make_connector(asked: KVTransferConfig, cache: KVCache) -> Connector:
    options = asked.kv_connector_extra_config
    on_host = asked.kv_connector == HOST_CONNECTOR
    name = "cpu_bytes_to_use" if on_host else "max_bytes"
    size = options[name]
    if size < 2 * cache.block_bytes:
        raise ValueError(f"{name} must be at least two blocks: {2 * cache.block_bytes}")
    if not on_host:
        folder = Path(options["shared_storage_path"]).expanduser().absolute()
        return FolderConnector(folder, size, cache.block_bytes)
    if size > host_memory():
        raise ValueError(f"{name} is {gib(size)}, and the host has {gib(host_memory())}")
    return HostConnector(size, cache.block_bytes, cache.tensors[0].device)
