"""The part of a KV connector's keys that identifies the model."""

import functools
import hashlib
import importlib.metadata
import json
from typing import Any

from stepgraph.config import EngineConfig
from stepgraph.models.backbone import Backbone
from stepgraph.models.loading.forward_digest import forward_digest
from stepgraph.models.loading.identity import computation_fields, digest_tensors
from stepgraph.models.registry import registered_models
from stepgraph.runtime.builder import DraftModel
from stepgraph.runtime.planning.plan import Plan
from stepgraph.runtime.runner.step_buffers import StepBuffers
from stepgraph.runtime.weights.updates import WeightUpdater, checkpoint_tensors

# Raise it when a checkpoint's keys and values change, in their numbers or in their layout.
KEY_VERSION = 2


class ConnectorKey:
    """Owns the description of all that shapes a KV block, besides what the block's hash covers.

    It holds the checkpoint's names and the engine's arguments, and none of our attribute names.
    """

    def __init__(
        self,
        config: EngineConfig,
        plan: Plan,
        weights: WeightUpdater,
        draft: DraftModel | None,
        buffers: StepBuffers,
    ) -> None:
        self._weights = weights
        self._draft = draft
        settings = {
            "version": KEY_VERSION,
            "config": computation_fields(weights.model_config.fields),
            "code": _describe_code(weights.model, buffers),
            "dtype": str(plan.dtype),
            "kv_cache_dtype": str(plan.cache_dtype),
            "block_size": plan.limits.block_size,
        }
        if config.batch_invariant:  # it promises equal bits, which other kernels do not give
            settings["batch_invariant"] = plan.device.type, plan.platform_name
        if plan.quantizes_activations:
            settings["quantize_activations"] = True
        if draft:  # its keys and values share the target's blocks
            settings["draft"] = {
                "method": draft.method,
                "config": computation_fields(draft.config_fields),
                "code": _describe_code(draft.model, buffers),
            }
            if draft.plan.quantizes_activations:
                settings["draft_quantize_activations"] = True
        described = json.dumps(settings, sort_keys=True, default=repr)
        self._settings = hashlib.sha256(described.encode()).digest()

    def digest(self) -> bytes:
        """It changes when the weights do."""
        return self._settings + self._weights.digest() + self._draft_weights

    @functools.cached_property
    def _draft_weights(self) -> bytes:
        return digest_tensors(checkpoint_tensors(self._draft.model)) if self._draft else b""


def _describe_code(model: Backbone, buffers: StepBuffers) -> dict[str, Any]:
    """Identifies model code that KEY_VERSION does not cover: transformers', or a user's."""
    described = {}
    if any(type(module).__module__.startswith("transformers.") for module in model.modules()):
        described["transformers"] = importlib.metadata.version("transformers")
    if type(model) in registered_models().values():
        buffers.clear()  # a step of padding writes nothing
        batch = buffers.batch(2, 1, decode=False)
        digest = forward_digest(model, checkpoint_tensors(model), buffers.tokens[:2], batch)
        described["forward"] = digest.hex()
    return described
