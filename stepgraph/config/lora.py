"""How many LoRA adapters an engine holds, and how large."""

from typing import Annotated

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, integer_in

MAX_LORAS = 1024
MAX_LORA_RANK = 1024


@argument_group
class LoRAArguments:
    """LoRA"""

    enable_lora: Annotated[bool, checks.flag, "Accept a `lora_request` with each prompt."] = False
    max_loras: Annotated[
        int | None,
        integer_in(1, MAX_LORAS),
        "How many adapters the device holds at once; by default 1.",
    ] = None
    max_lora_rank: Annotated[
        int | None,
        integer_in(1, MAX_LORA_RANK),
        "The highest rank that an adapter may have; by default 16.",
    ] = None


def check_lora(lora: LoRAArguments) -> None:
    if (lora.max_loras or lora.max_lora_rank) and not lora.enable_lora:
        raise ValueError("max_loras and max_lora_rank need enable_lora=True")
