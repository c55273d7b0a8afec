"""Making transformers' RoPE modules fit a step that holds many sequences.

For the types `dynamic` and `longrope` they choose their frequencies by the largest position in a
call, and remember the choice. Here each gets fixed frequencies.
"""

import copy
from typing import Any

from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stepgraph.models.layers.long_rope import LongRopeSwitch


def fix_rope_frequencies(model: nn.Module, max_model_len: int) -> None:
    """Freeze dynamic RoPE, and make LongRoPE choose its factors for each token.

    Dynamic RoPE would change only past max_position_embeddings, which no sequence reaches.
    """
    short_contexts = set()
    for module in list(model.modules()):
        rope_types = _rope_types(module)
        if not {"dynamic", "longrope"} & set(rope_types.values()):
            continue
        _stop_updates(module)
        for layer_type, rope_type in rope_types.items():
            if rope_type == "longrope":
                short_context = _short_context(module, layer_type)
                if short_context < max_model_len:
                    short_contexts.add(short_context)
                    _add_long_factors(module, layer_type, short_context)
    if len(short_contexts) > 1:
        raise ValueError("its layers change to LongRoPE's long factors at different lengths")
    if short_contexts:
        switch = LongRopeSwitch(short_contexts.pop())
        for module in [x for x in model.modules() if hasattr(x, "with_long_factors")]:
            module.long_rope_switch = switch
            module.register_forward_hook(_choose_factors, with_kwargs=True)


def _rope_types(module: nn.Module) -> dict[str | None, str]:
    """By layer type. A module that serves all layers alike has the one key None."""
    rope_type = getattr(module, "rope_type", {})
    return rope_type if isinstance(rope_type, dict) else {None: rope_type}


def _stop_updates(module: Any) -> None:
    """Once a module is built, its type decides only whether it updates its frequencies."""
    if isinstance(module.rope_type, dict):
        module.rope_type = dict.fromkeys(module.rope_type, "default")
    else:
        module.rope_type = "default"


def _short_context(module: Any, layer_type: str | None) -> int:
    parameters = module.config.rope_parameters
    if layer_type is not None:
        parameters = parameters[layer_type]
    return parameters["original_max_position_embeddings"]


def _add_long_factors(module: Any, layer_type: str | None, short_context: int) -> None:
    if not hasattr(module, "with_long_factors"):
        module.with_long_factors = copy.deepcopy(module, {id(module.config): module.config})
    compute_frequencies = ROPE_INIT_FUNCTIONS["longrope"]
    inv_freq, _ = compute_frequencies(
        module.config, seq_len=short_context + 1, layer_type=layer_type
    )
    name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
    setattr(module.with_long_factors, name, inv_freq)


def _choose_factors(
    module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], short: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    short_cos, short_sin = short
    long_cos, long_sin = module.with_long_factors(*arguments, **keywords)
    switch = module.long_rope_switch
    return switch(short_cos, long_cos), switch(short_sin, long_sin)
