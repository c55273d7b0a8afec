"""Choosing and building an engine's KV connector."""

from pathlib import Path

from stepgraph.config import HOST_CONNECTOR, EngineConfig, KVTransferConfig
from stepgraph.runtime.cache.kv_cache import KVCache
from stepgraph.runtime.kv_connectors.connector import Connector
from stepgraph.runtime.kv_connectors.folder import FolderConnector
from stepgraph.runtime.kv_connectors.host import HostConnector
from stepgraph.runtime.kv_connectors.key import ConnectorKey
from stepgraph.runtime.kv_connectors.transfer import KVTransfer
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.runner.memory_budget import gib, host_memory
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.speculation.draft_loading import Draft
from stepgraph.runtime.weights.updates import WeightUpdater


def make_kv_transfer(
    config: EngineConfig,
    plan: Plan,
    weights: WeightUpdater,
    draft: Draft | None,
    buffers: StepBuffers,
    cache: KVCache,
) -> KVTransfer | None:
    """None for an engine without a connector."""
    asked = config.kv_transfer_config
    if asked is None:
        return None
    connector = _make_connector(asked, cache)
    key = ConnectorKey(config, plan, weights, draft, buffers)
    return KVTransfer(connector, cache, key.digest, asked.kv_role)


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
