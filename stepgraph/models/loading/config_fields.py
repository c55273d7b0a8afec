"""Which fields of config.json a model reads, and which are known to change no result."""

import inspect
import re
import sys
from typing import Any

from stepgraph.models import registry
from stepgraph.models.backbone import Backbone, is_built_in
from stepgraph.models.config import OUTER_FIELDS, ModelConfig
from stepgraph.models.families.classifiers import HEAD_FIELDS, split_classifier_name
from stepgraph.models.families.text_only import TextOnly

ENGINE_FIELDS = frozenset({"model_type", *OUTER_FIELDS})
"""Read for every model."""
ROPE_FIELDS = frozenset(
    {
        "rope_parameters",
        "rope_scaling",
        "rope_theta",
        "partial_rotary_factor",
        "original_max_position_embeddings",
    }
)

# Stored checksums leave these out, so a change here makes KV entries miss and stops --resume.
_HARMLESS_FIELDS = frozenset({
    # Notes on how the checkpoint was made.
    "_commit_hash", "_name_or_path", "auto_map", "finetuning_task", "name_or_path",
    "transformers.js_config", "transformers_version",
    # How transformers runs it.
    "_attn_implementation", "_attn_implementation_autoset", "attn_implementation",
    "cache_implementation", "chunk_size_feed_forward", "is_encoder_decoder", "output_attentions",
    "output_hidden_states", "output_router_logits", "pretraining_tp", "reorder_and_upcast_attn",
    "return_dict", "use_cache",
    # Training.
    "apply_spec_augment", "aux_loss_alpha", "gradient_checkpointing", "init_std",
    "initializer_factor", "initializer_range", "router_aux_loss_coef", "router_jitter_noise",
    "seq_aux", "sinusoidal_pos_embds",
    # Heads that are not loaded, and a classifier's labels.
    "classifier_proj_size", "id2label", "label2id", "median_filter_width", "num_labels",
    "problem_type", "task_specific_params", "use_weighted_layer_sum",
    # The tokenizer gives these.
    "bos_token_id", "pad_token_id",
    # vLLM needs these to allow an embedding's `dimensions`, which we always allow.
    "is_matryoshka", "matryoshka_dimensions",
})  # fmt: skip
_HARMLESS_PATTERN = re.compile(
    r".*(dropout(_prob|_rate)?|pdrop|layerdrop)|mask_(time|feature)_.*|summary_.*"
)


def is_harmless(name: str) -> bool:
    """Whether the field changes no logit, unless `is_read` says that a model reads it."""
    return name in _HARMLESS_FIELDS or _HARMLESS_PATTERN.fullmatch(name) is not None


def is_read(name: str, model_class: type[Backbone], fields: dict[str, Any]) -> bool:
    """Whether the engine, or the model that `fields` describe, follows or checks this field."""
    if name in ENGINE_FIELDS:
        return True
    if name in HEAD_FIELDS and split_classifier_name(fields.get("architectures") or ()):
        return True
    if name in {*model_class.defaults, *model_class.aliases, *model_class.supported}:
        return True
    if name in ROPE_FIELDS and "rope_theta" in model_class.defaults:
        return True
    if not is_built_in(model_class):
        return _is_read_by_custom_class(name, model_class, fields)
    if name == "text_config":
        return has_text_config(model_class, fields)
    # The transformers backend and the vision towers run transformers' code.
    if model_class.modality == "image" or not model_class.defaults:
        return _is_read_by_transformers(name, fields)
    return False


def has_text_config(model_class: type[Backbone], fields: dict[str, Any]) -> bool:
    """Whether the decoder's fields are in `text_config`."""
    if issubclass(model_class, TextOnly):
        return fields.get("text_config") is not None
    return model_class.modality == "image"


def _is_read_by_transformers(name: str, fields: dict[str, Any]) -> bool:
    """Searches the source too, since transformers' models read fields that no config declares."""
    import transformers

    for architecture in fields["architectures"]:
        model_class = getattr(transformers, architecture, None)
        if model_class is None:
            continue
        config_class = model_class.config_class
        modules = [sys.modules[cls.__module__] for cls in (model_class, config_class)]
        source = "".join(map(inspect.getsource, modules))
        if name in ROPE_FIELDS and "rope_parameters" in source:
            return True
        escaped = re.escape(name)
        usage = rf'config\.{escaped}\b|(config, |kwargs\.get\(|kwargs\.pop\()"{escaped}"'
        declared = hasattr(config_class, name) or name in config_class.attribute_map
        if declared or name in inspect.signature(config_class).parameters:
            return True
        if re.search(usage, source):
            return True
    return False


class _RecordingFields(dict[str, Any]):
    """A config's fields, which record in `names` each name that is looked up."""

    def __init__(self, fields: dict[str, Any], names: set[str]) -> None:
        super().__init__(fields)
        self.names = names

    def __getitem__(self, name: str) -> Any:
        self.names.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self.names.add(str(name))
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.names.add(name)
        return super().get(name, default)


def _is_read_by_custom_class(
    name: str, model_class: type[Backbone], fields: dict[str, Any]
) -> bool:
    """Build a user's model class without weights, and record which fields it looks up.

    A model that keeps its config may read any field later, so all count as read.
    """
    names: set[str] = set()
    stated = ModelConfig({})
    stated.fields = _RecordingFields(fields, names)
    config = model_class.read_config(stated)
    config.fields = _RecordingFields(config.fields, names)
    config.max_model_len = 1
    model = registry.build_model(model_class, config)
    attributes = (value for module in model.modules() for value in vars(module).values())
    keeps_config = any(
        isinstance(value, ModelConfig) or value is config.fields for value in attributes
    )
    return keeps_config or name in names or name in ("vocab_size", "max_position_embeddings")
