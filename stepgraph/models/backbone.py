"""The base class of all models: from tokens to hidden states, without a head."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.models.config import ModelConfig, check_types, resolve_fields
from stepgraph.models.layers.linear import Linear
from stepgraph.models.layers.moe import unstack_experts
from stepgraph.models.layers.task_head import TaskHead
from stepgraph.models.sharding.shard import Shard

MODEL_PARALLEL_ARGUMENTS = ("tensor_parallel_size", "pipeline_parallel_size")


class Backbone(nn.Module):
    """A model, built from a `ModelConfig`, whose modules have the checkpoint's names.

    It owns the weights, and the rules that map a checkpoint's config fields and weight names to
    its own. `forward(tokens, batch)` returns hidden states [num_tokens, hidden_size]. The engine's
    task puts a head on them: a pooler, or the LM head of a `CausalLM`.
    """

    supports_sharding: ClassVar[bool] = True
    """Whether tensor and pipeline parallelism can split it across ranks."""
    is_encoder: ClassVar[bool] = False
    """An encoder runs each prompt in one step, has no KV cache, and cannot generate."""
    modality: ClassVar[str | None] = None
    """The key of `multi_modal_data` that it accepts."""
    unsupported_arguments: ClassVar[tuple[str, ...]] = ()
    """Arguments of `LLM` that it does not support, and that must keep their defaults."""
    overflows_float16: ClassVar[bool] = False
    """Whether its activations exceed float16's range."""
    prefers_float16: ClassVar[bool] = False
    """Whether a GPU runs it in float16 if the checkpoint names no 16-bit type. Encoders all do."""
    has_sparse_attention: ClassVar[bool] = False
    """Whether an indexer selects the keys that each query reads, from a cache of latents."""
    has_recurrent_windows: ClassVar[bool] = False
    """Whether its sliding windows are in the recurrent state, and take no room in the KV cache."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Values for fields that config.json omits. A built-in family lists every field it reads."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """From an alias to its config field. As in transformers, the alias wins if both are set."""
    supported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """From a config field to the values that the model implements. Any other is refused."""
    checkpoint_prefixes: ClassVar[tuple[str, ...]] = ("model.",)
    """Prefixes to strip from a checkpoint's weight names, in this order."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Substrings to replace in a checkpoint's weight names, in this order."""
    ignored_weights: ClassVar[tuple[str, ...]] = ()
    """Suffixes of weight names that some checkpoints hold and the model does not use."""

    def __init__(self) -> None:
        super().__init__()
        self.shard = Shard()
        self._head_weight_names: dict[str, str | None] = {}

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Apply `defaults`, `aliases` and `supported`. The constructor receives the result."""
        fields = resolve_fields(config.fields, cls.defaults, cls.aliases, cls.supported)
        # Not for a user's class, whose field may be a number by default and a list in the file.
        if is_built_in(cls):
            check_types(fields, cls.defaults)
        return ModelConfig(fields)

    @classmethod
    def residual_size(cls, config: ModelConfig) -> int:
        """The size of a token's residual stream, which one pipeline stage sends to the next."""
        return config.get("hidden_size") or config.n_embd

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """The model's name for one of the checkpoint's tensors, or None to skip the tensor."""
        if checkpoint_name.endswith(self.ignored_weights):
            return None
        name = checkpoint_name
        for prefix in self.checkpoint_prefixes:
            name = name.removeprefix(prefix)
        for old, new in self.renames.items():
            name = name.replace(old, new)
        return name

    def add_task_head(self, head: TaskHead, unused_weights: Iterable[str]) -> None:
        """Call it before loading. `unused_weights` are the checkpoint's, of another task's head."""
        self.task_head = head
        self._head_weight_names = dict.fromkeys(unused_weights)
        for checkpoint_name, name in head.weight_names():
            self._head_weight_names[checkpoint_name] = f"task_head.{name}"

    def find_weight_name(self, checkpoint_name: str) -> str | None:
        """`map_weight_name`, for the weights of a task head too."""
        if checkpoint_name in self._head_weight_names:
            return self._head_weight_names[checkpoint_name]
        return self.map_weight_name(checkpoint_name)

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """This rank's shards of one of the checkpoint's tensors, under the model's names.

        It must not write to `tensor`, whose pages may be dropped and read from the file again.
        """
        name = self.find_weight_name(checkpoint_name)
        if name is None:
            return
        for part_name, part in unstack_experts(name, tensor):
            if self.shard.holds(part_name):
                yield part_name, self.shard.take(part_name, part)

    def finish_loading(self) -> None:
        """Called once the weights are on the device."""

    def example_hidden_state(self) -> Tensor:
        """Once it is loaded: a tensor with the size, dtype and device of one row of `forward`."""
        raise NotImplementedError

    def get_lm_head(self) -> Linear | None:
        return None


def is_built_in(model_class: type[nn.Module]) -> bool:
    return model_class.__module__.startswith("stepgraph.")
