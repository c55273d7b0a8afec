"""`hf_overrides`: each one takes effect, whichever layout config.json has, or is refused."""

from typing import Any

from stepgraph.config import checks
from stepgraph.models.backbone import Backbone, is_built_in
from stepgraph.models.config import FULL, SLIDING
from stepgraph.models.loading.config_fields import (
    ENGINE_FIELDS,
    ROPE_FIELDS,
    has_text_config,
    is_harmless,
    is_read,
)

_ORIGINAL_MAX_POSITIONS = "original_max_position_embeddings"
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
"""They describe the trained model, so they are kept when the RoPE type changes."""
_MROPE_KEYS = ("mrope_section", "mrope_interleaved")
"""These are kept too, and an override may only repeat them."""
_NESTED_THETAS = {
    "rope_local_base_freq": SLIDING,  # Gemma 3
    "global_rope_theta": FULL,  # ModernBERT
    "local_rope_theta": SLIDING,
    "rope_theta": "main",  # DeepSeek-V4
    "compress_rope_theta": "compress",
}
"""Top-level fields that transformers saves as the `rope_theta` of one set in `rope_parameters`."""
_DERIVED_LISTS = {
    "compress_ratios": "layer_types",
    "full_attention_interval": "layer_types",
    "full_attn_idxs": "layer_types",
    "global_attn_every_n_layers": "layer_types",
    "max_window_layers": "layer_types",
    "sliding_window_pattern": "layer_types",
    "first_k_dense_replace": "mlp_layer_types",
    "num_hash_layers": "mlp_layer_types",
}
"""Fields that only give the default of a list, which transformers saves beside them."""
_SCALING_KEYS = {
    "default": (),
    "dynamic": ("factor", _ORIGINAL_MAX_POSITIONS),
    "linear": ("factor", _ORIGINAL_MAX_POSITIONS),
    "llama3": ("factor", _ORIGINAL_MAX_POSITIONS, "low_freq_factor", "high_freq_factor"),
    "longrope": (
        "factor",
        _ORIGINAL_MAX_POSITIONS,
        "attention_factor",
        "short_factor",
        "long_factor",
    ),
    "yarn": (
        "factor",
        _ORIGINAL_MAX_POSITIONS,
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
}


def apply_hf_overrides(
    fields: dict[str, Any], overrides: dict[str, Any], model_class: type[Backbone]
) -> dict[str, Any]:
    """The fields of config.json with the overrides, in the layout that the file has."""
    for name in overrides:
        checks.text("a key of hf_overrides", name)
    if has_text_config(model_class, fields):
        return _apply_with_text_config(fields, overrides, model_class)
    merged = _merge(fields, overrides, model_class)
    for name, value in overrides.items():
        if name in fields and not is_built_in(model_class):
            continue  # a user's class may read it from a copy of the config
        if not is_read(name, model_class, merged):
            _require_no_effect(name, value, fields, model_class)
    return merged


def _apply_with_text_config(
    fields: dict[str, Any], overrides: dict[str, Any], model_class: type[Backbone]
) -> dict[str, Any]:
    """A decoder's field goes into text_config, even if it was given at the top."""
    merged = dict(fields)
    stated = checks.mapping("text_config", fields.get("text_config") or {})
    text = checks.mapping("text_config in hf_overrides", overrides.get("text_config", {}))
    text_names = {*model_class.defaults, *model_class.aliases, *model_class.supported, *ROPE_FIELDS}
    for name, value in overrides.items():
        if name == "text_config":
            continue
        if name == "tie_word_embeddings":  # both levels have it
            merged[name] = value
            text[name] = value
        elif name in text_names:
            text.setdefault(name, value)
        elif name == "vision_config" and is_read(name, model_class, fields):
            merged[name] = _merge_vision_config(fields.get(name) or {}, value)
        elif is_read(name, model_class, fields):
            merged = _merge(merged, {name: value}, model_class)
        else:
            _require_no_effect(name, value, fields, model_class)
    for name, value in text.items():
        if name not in text_names | ENGINE_FIELDS:
            _require_no_effect(name, value, stated, model_class)
    return merged | {"text_config": _merge(stated, text, model_class)}


def _merge_vision_config(stated: dict[str, Any], overrides: Any) -> dict[str, Any]:
    import transformers

    overrides = checks.mapping("vision_config in hf_overrides", overrides)
    model_type = (stated | overrides).get("model_type")
    known = set(stated)
    if model_type in transformers.CONFIG_MAPPING:
        known |= transformers.CONFIG_MAPPING[model_type]().to_dict().keys()
    for name in overrides:
        if name not in known:
            raise ValueError(
                f"hf_overrides has {name!r} in vision_config, which this model does not read; "
                f"{checks.nearest(name, known)}"
            )
    return stated | overrides


def _require_no_effect(
    name: str, value: Any, fields: dict[str, Any], model_class: type[Backbone]
) -> None:
    """Refuse an override of an unread field, unless it is harmless or repeats or removes it."""
    if is_harmless(name) or (name in fields and value in (None, fields[name])):
        return
    known = {*fields, *model_class.defaults, *ENGINE_FIELDS}
    if "rope_theta" in model_class.defaults:
        known |= ROPE_FIELDS
    raise ValueError(
        f"hf_overrides has {name!r}, which this model does not read; "
        f"{checks.nearest(name, known - {name})}"
    )


def _require_unlisted(
    fields: dict[str, Any], overrides: dict[str, Any], model_class: type[Backbone]
) -> None:
    for name, list_name in _DERIVED_LISTS.items():
        is_changed = name in overrides and overrides[name] != fields.get(name)
        is_listed = list_name in model_class.defaults and fields.get(list_name) is not None
        if is_changed and is_listed and list_name not in overrides:
            raise ValueError(
                f"hf_overrides has {name!r}, but config.json has {list_name}, which takes "
                f"precedence; override {list_name} too, with None or a list"
            )


def _merge(
    fields: dict[str, Any], overrides: dict[str, Any], model_class: type[Backbone]
) -> dict[str, Any]:
    _require_unlisted(fields, overrides, model_class)
    merged = dict(fields)
    for alias, name in {"torch_dtype": "dtype", **model_class.aliases}.items():
        if alias in overrides or name in overrides:  # the file's other spelling must not win
            merged.pop(alias, None)
            merged.pop(name, None)
    merged |= overrides
    text = overrides.get("text_config")
    if isinstance(text, dict):
        merged["text_config"] = (fields.get("text_config") or {}) | text
    for name in overrides.keys() & {"dtype", "torch_dtype"}:
        if merged[name]:
            merged[name] = str(merged[name]).removeprefix("torch.")
    if overrides.keys() & ROPE_FIELDS:
        merged |= _merge_rope(fields, overrides)
    for name, set_name in _NESTED_THETAS.items():
        if overrides.get(name) is None:
            continue
        sets = checks.mapping("rope_parameters", merged.get("rope_parameters") or {})
        if isinstance(sets.get(set_name), dict):
            sets[set_name] = sets[set_name] | {"rope_theta": overrides[name]}
            merged["rope_parameters"] = sets
    return merged


def _merge_rope(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The RoPE fields of the merged config.

    The file and the overrides may each use `rope_parameters` (transformers 5) or `rope_scaling`
    with `rope_theta` (transformers 4).
    """
    parameters = checks.mapping("rope_parameters", fields.get("rope_parameters") or {})
    scaling = checks.mapping("rope_scaling", fields.get("rope_scaling") or {})
    ropes = _by_layer_type(parameters)
    if scaling:
        ropes[FULL] = _unscaled(ropes.get(FULL, {})) | scaling
    is_nested = _is_nested(parameters)

    # A null is applied first, so that it cannot undo what the other name asks for.
    names: list[str] = [name for name in ("rope_scaling", "rope_parameters") if name in overrides]
    for name in sorted(names, key=lambda name: bool(overrides[name])):
        given = checks.mapping(f"{name} in hf_overrides", overrides[name] or {})
        is_nested |= _is_nested(given)
        for layer_type, rope in _by_layer_type(given).items():
            ropes[layer_type] = _override_rope(name, ropes.get(layer_type, {}), rope)

    for key in _UNSCALED_KEYS:
        if overrides.get(key) is not None and key in ropes.get(FULL, {}):
            ropes[FULL] = ropes[FULL] | {key: overrides[key]}

    result: dict[str, Any] = {"rope_parameters": None, "rope_scaling": None}
    if is_nested:
        return result | {"rope_parameters": ropes}
    rope = ropes[FULL]
    if _ORIGINAL_MAX_POSITIONS in fields and _ORIGINAL_MAX_POSITIONS not in overrides:
        # The file's top-level value would take precedence, so it must follow the override.
        for name in names:
            if _ORIGINAL_MAX_POSITIONS in (overrides[name] or {}):
                result[_ORIGINAL_MAX_POSITIONS] = rope[_ORIGINAL_MAX_POSITIONS]
    layout = "rope_parameters" if parameters else "rope_scaling"
    return result | {layout: rope or None}


def _is_nested(rope: dict[str, Any]) -> bool:
    return FULL in rope or SLIDING in rope


def _by_layer_type(rope: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """RoPE parameters by layer type. A set that is not nested counts as full attention's."""
    if not _is_nested(rope):
        return {FULL: rope}
    return {
        layer_type: checks.mapping(f"{layer_type} in rope_parameters", parameters or {})
        for layer_type, parameters in rope.items()
    }


def _unscaled(rope: dict[str, Any]) -> dict[str, Any]:
    return {key: rope[key] for key in (*_UNSCALED_KEYS, *_MROPE_KEYS) if key in rope}


def _override_rope(name: str, stated: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Parameters with a type replace the scaling, and those without one adjust it."""
    if not given:
        return _unscaled(stated) | {"rope_type": "default"}
    has_type = "rope_type" in given or "type" in given
    rope = (_unscaled(stated) if has_type else stated) | given
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if str(rope_type) in _SCALING_KEYS:  # other types are refused later, or run in transformers
        known = {"rope_type", "type", *_UNSCALED_KEYS, *_SCALING_KEYS[rope_type]}
        for key, value in given.items():
            if key not in known and value != stated.get(key):
                raise ValueError(
                    f"hf_overrides has {key!r} in {name}, which RoPE of type {rope_type!r} does "
                    f"not read; {checks.nearest(key, known)}"
                )
    return rope | {"rope_type": rope_type}
