"""Inputs other than text: images and prompt embeddings."""

from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.fields import argument_group, integer_in


def _limits_by_modality(name: str, value: Any) -> dict[str, int]:
    limits = checks.mapping(name, value)
    return {modality: checks.integer(name, limit, 0) for modality, limit in limits.items()}


@argument_group
class MultimodalArguments:
    """Multimodal inputs"""

    limit_mm_per_prompt: Annotated[
        dict[str, int] | None,
        _limits_by_modality,
        "The most items of each modality in a prompt, such as {'image': 4}.",
    ] = None
    language_model_only: Annotated[
        bool, checks.flag, "Refuse prompts with images or audio, and do not load Qwen's tower."
    ] = False
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        checks.mapping,
        "Settings of the image processor, such as {'do_image_splitting': False}.",
    ] = None
    image_cache_bytes: Annotated[
        int | None,
        integer_in(0, 2**50),
        "Device memory for image features; by default up to 512 MiB.",
    ] = None
    enable_prompt_embeds: Annotated[
        bool,
        checks.flag,
        "Accept prompts given as {'prompt_embeds': tensor of [num_tokens, hidden_size]}.",
    ] = False
