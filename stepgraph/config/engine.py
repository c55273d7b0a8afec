"""All groups of arguments, joined into one flat config."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from stepgraph.config import checks, vllm_arguments
from stepgraph.config.cache import CacheArguments
from stepgraph.config.chat import ChatArguments
from stepgraph.config.compilation import CompilationArguments
from stepgraph.config.fields import build_config, check_fields, declarations, describe
from stepgraph.config.kv_transfer import KVTransferArguments, check_kv_transfer
from stepgraph.config.lora import LoRAArguments, check_lora
from stepgraph.config.model import ModelArguments
from stepgraph.config.multimodal import MultimodalArguments
from stepgraph.config.parallel import ParallelArguments, check_parallelism
from stepgraph.config.pooling import PoolingArguments
from stepgraph.config.sampling import SamplingArguments
from stepgraph.config.scheduler import SchedulerArguments
from stepgraph.config.speculation import SpeculationArguments, check_speculation


@dataclasses.dataclass(kw_only=True)
class EngineConfig(
    # A dataclass lists the fields of its last base first.
    ParallelArguments,
    KVTransferArguments,
    LoRAArguments,
    SpeculationArguments,
    MultimodalArguments,
    PoolingArguments,
    SamplingArguments,
    CompilationArguments,
    CacheArguments,
    SchedulerArguments,
    ChatArguments,
    ModelArguments,
):
    """Owns the arguments of one `LLM`, checked as far as that needs no checkpoint or device.

    What is left at None or "auto" is decided later, in runtime/planning/.
    """

    without_effect: tuple[str, ...] = ()
    """The names of vLLM's arguments that were given and change nothing, for `explain`."""

    def __post_init__(self) -> None:
        check_fields(self)
        check_parallelism(self, batch_invariant=self.batch_invariant)
        check_lora(self)
        if self.speculative_config is not None:
            check_speculation(self.speculative_config, parallel=self)
        if self.kv_transfer_config is not None:
            check_kv_transfer(cache=self, parallel=self)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Takes vLLM's other arguments too, and the `vars` of a config. None means the default.

        An unknown name is a `TypeError` that says what was meant.
        """
        if arguments.get("model") is None:
            checks.refuse("model", "a name or a path", None)
        ours, without_effect = vllm_arguments.translate(arguments)
        without_effect += ours.pop("without_effect", ())
        config = build_config(cls, ours)
        config.without_effect = tuple(sorted(without_effect))
        return config

    def with_replicas(self, num_replicas: int) -> Self:
        """After elastic scaling, which also reaches sizes that no engine can start with."""
        scaled = copy.copy(self)
        scaled.data_parallel_size = num_replicas
        return scaled

    def refuse(self, names: Iterable[str], subject: str) -> None:
        """Raise if one of these arguments asks for anything, since `subject` cannot give it."""
        defaults = EngineConfig(model=self.model)
        for name in names:
            # An empty list and runner="generate" ask for no more than the defaults do.
            if getattr(self, name) not in (getattr(defaults, name), [], "generate"):
                raise ValueError(f"{name} cannot be used with {subject}; leave it out")


def describe_arguments() -> str:
    """The help for every argument. Each group's docstring is the title of its section."""
    groups = reversed(EngineConfig.__bases__)
    return "\n\n".join(describe(group.__doc__ or "", declarations(group)) for group in groups)
