"""Which LoRA adapter a request uses."""

import os
from dataclasses import dataclass

from stepgraph.config import checks

__all__ = ["LoRARequest"]


@dataclass(frozen=True)
class LoRARequest:
    """The name and the id are labels. An adapter is known by the weights that `lora_path` holds."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    """A folder that PEFT has saved, or a name on the Hugging Face Hub."""

    def __post_init__(self) -> None:
        checks.text("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1, 2**63 - 1)
        # A string, so that an output that names its adapter can be written as JSON.
        object.__setattr__(self, "lora_path", checks.path("lora_path", self.lora_path))
