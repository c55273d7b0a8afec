"""What a pooling model computes, from its checkpoint and from `pooler_config`."""

from dataclasses import replace
from typing import Any

from stepgraph.config import checks
from stepgraph.config.pooling import PoolerConfig
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.classifiers import (
    Classifier,
    numbered_labels,
    read_classifier,
    split_classifier_name,
)
from stepgraph.models.layers.task_head import NormalizeSpec
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.colbert import read_stanford_colbert
from stepgraph.models.loading.sentence_transformers import (
    activation_of_class,
    read_sentence_transformers,
    tokenizer_limit,
)
from stepgraph.models.pooling import LabelTokens, PoolingConfig
from stepgraph.models.registry import native_model_class
from stepgraph.pooling_params import EMBEDDING_TASKS, TASKS, TOKEN_TASKS

_SEQUENCE_POOLING = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_TOKEN_POOLING = ("ALL", "STEP")
_CAUSAL_LM_NAMES = {
    "GPT2": "GPT2LMHeadModel",
    "Gemma3Text": "Gemma3ForCausalLM",
    "Qwen3_5Text": "Qwen3_5ForCausalLM",
}
"""For the families whose causal LM is not named `...ForCausalLM`."""
_ACTIVATION_OF_PROBLEM = {"regression": "identity", "multi_label_classification": "sigmoid"}


def read_pooling_config(
    checkpoint: Checkpoint, model: ModelConfig, is_encoder: bool, asked: dict[str, Any]
) -> PoolingConfig:
    """`asked` is `pooler_config`. If it has a mode, sentence-transformers' files are not read."""
    asked = _checked(asked)
    mode = _SEQUENCE_POOLING.get(asked.get("seq_pooling_type", ""))
    classifier = read_classifier(model)
    wants_embeddings = asked.get("task") in EMBEDDING_TASKS
    label_tokens = None if wants_embeddings else _label_tokens(model)
    config = None
    if "HF_ColBERT" in model.get("architectures", []):
        config = read_stanford_colbert(checkpoint)
    elif not (mode or label_tokens):
        config = read_sentence_transformers(checkpoint)

    # The files may be for another task: a classifier can have those of the model it started from.
    if config and (classifier or wants_embeddings) and config.embeds != wants_embeddings:
        config = None
    if config is None:
        config = PoolingConfig(modes=("cls" if is_encoder else "lasttoken",))
        if classifier and not wants_embeddings:
            config = PoolingConfig(tasks=(), max_seq_length=tokenizer_limit(checkpoint))
    if not config.tasks:  # the head is the one that config.json names
        if classifier is None:
            raise ValueError("modules.json lists only a Transformer, and that is no classifier")
        config = _with_classifier(config, classifier, label_tokens, model)
    elif classifier:
        config = replace(config, unused_weights=_weight_names(classifier))
    if config.labels and config.activation is None:
        config = replace(config, activation=_stated_activation(model))
    if mode:
        config = replace(config, modes=(mode,), reason="asked for")
    return _with_asked_defaults(_with_asked_task(config, asked), asked)


def as_pooling_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """config.json's fields, changed so that a decoder loads with or without a saved LM head.

    An architecture with no head, or another one, gets its causal LM's name too. The LM head is
    tied, so it takes no memory.
    """
    model_class = native_model_class(ModelConfig(fields))
    if model_class and model_class.is_encoder:
        return fields
    # Gemma 4's "vision" is about images' tokens alone.
    is_bidirectional = fields.get("use_bidirectional_attention") not in (None, False, "vision")
    if fields.get("is_causal") is False or is_bidirectional:
        raise ValueError("decoders that attend in both directions are not supported")
    names = checks.listed("architectures in config.json", fields.get("architectures") or [])
    for name in list(map(str, names)):
        family, _ = split_classifier_name([name]) or (name.removesuffix("Model"), None)
        if family != name:
            names.append(_CAUSAL_LM_NAMES.get(family, family + "ForCausalLM"))
    return fields | {"architectures": names, "tie_word_embeddings": True}


def _checked(asked: dict[str, Any]) -> dict[str, Any]:
    """Without None, and with `pooling_type` under the name of its kind."""
    for name in asked:
        checks.choice("a key of pooler_config", name, PoolerConfig.__annotations__)
    given = {name: value for name, value in asked.items() if value is not None}
    if pooling_type := given.pop("pooling_type", None):
        checks.choice("pooling_type", pooling_type, [*_SEQUENCE_POOLING, *_TOKEN_POOLING])
        name = "tok_pooling_type" if pooling_type in _TOKEN_POOLING else "seq_pooling_type"
        if given.setdefault(name, pooling_type) != pooling_type:
            raise ValueError(f"pooling_type contradicts {name}; pass only one of them")
    checks.choice("seq_pooling_type", given.get("seq_pooling_type", "CLS"), _SEQUENCE_POOLING)
    checks.choice("tok_pooling_type", given.get("tok_pooling_type", "ALL"), _TOKEN_POOLING)
    checks.choice("task", given.get("task", "embed"), TASKS)
    return given


def _label_tokens(model: ModelConfig) -> LabelTokens | None:
    """From the fields that vLLM takes in `hf_overrides`."""
    stated = model.get("classifier_from_token")
    is_qwen3_reranker = model.get("is_original_qwen3_reranker", False)
    if not (stated or is_qwen3_reranker) or not split_classifier_name(model.architectures):
        return None
    tokens = checks.listed("classifier_from_token", stated or ["no", "yes"])
    for token in tokens:
        checks.text("an entry of classifier_from_token", token)
    method = model.get("method", "from_2_way_softmax" if is_qwen3_reranker else None)
    checks.choice("method in hf_overrides", method, ["from_2_way_softmax", "no_post_processing"])
    is_difference = method == "from_2_way_softmax"
    if is_difference and len(tokens) != 2:
        checks.refuse("classifier_from_token", "two tokens: the false and the true one", stated)
    return LabelTokens(tuple(tokens), is_difference)


def _with_classifier(
    config: PoolingConfig,
    classifier: Classifier,
    label_tokens: LabelTokens | None,
    model: ModelConfig,
) -> PoolingConfig:
    # vLLM's fields. It writes them into the rerankers that it converts, and the second is older.
    uses_separator = model.get("use_sep_token", model.get("use_pad_token", not label_tokens))
    config = replace(config, concatenates_pairs=not uses_separator)
    if label_tokens:
        return replace(
            config,
            tasks=("classify", "token_classify"),
            label_tokens=label_tokens,
            labels=numbered_labels(1) if label_tokens.is_difference else label_tokens.names,
            reason="classifier_from_token",
        )
    config = replace(
        config, pooled_layers=classifier.layers, labels=classifier.labels, reason="the checkpoint's"
    )
    if classifier.mode is None:
        return replace(config, tasks=("token_classify",), defaults=classifier.defaults)
    if classifier.mode != "lasttoken":
        return replace(config, tasks=("classify",), modes=(classifier.mode,))
    text = checks.mapping("text_config", model.get("text_config", model.fields))
    pad_token_id = text.get("pad_token_id")
    return replace(config, tasks=("classify", "token_classify"), pad_token_id=pad_token_id)


def _weight_names(classifier: Classifier) -> tuple[str, ...]:
    names = [layer.name for layer in classifier.layers if not isinstance(layer, NormalizeSpec)]
    return tuple(f"{name}.{kind}" for name in names for kind in ("weight", "bias"))


def _stated_activation(model: ModelConfig) -> str | None:
    settings = checks.mapping("sentence_transformers", model.get("sentence_transformers", {}))
    stated = settings.get("activation_fn") or model.get("sbert_ce_default_activation_function")
    if stated:
        return activation_of_class("the activation in config.json", stated)
    return _ACTIVATION_OF_PROBLEM.get(str(model.get("problem_type")))


def _with_asked_task(config: PoolingConfig, asked: dict[str, Any]) -> PoolingConfig:
    """The first of a config's tasks is its default."""
    task = asked.get("task")
    if task is None and "tok_pooling_type" in asked:
        task = next((x for x in config.tasks if x in TOKEN_TASKS), "token_classify")
    if task is None:
        return config
    config.require_task(task)
    return replace(config, tasks=tuple(dict.fromkeys([task, *config.tasks])))


def _with_asked_defaults(config: PoolingConfig, asked: dict[str, Any]) -> PoolingConfig:
    defaults = config.defaults
    if asked.get("tok_pooling_type") == "ALL":
        if "step_tag_id" in asked:
            raise ValueError("step_tag_id in pooler_config needs STEP pooling, not ALL")
        defaults = replace(defaults, step_tag_id=None)
    names = ("dimensions", "normalize", "use_activation", "step_tag_id", "returned_token_ids")
    defaults = replace(defaults, **{name: asked[name] for name in names if name in asked})

    is_classifier = bool(config.labels)
    for_embeddings = ("dimensions", "normalize")
    for_classifiers = ("logit_mean", "logit_sigma", "returned_token_ids")
    for_other_task = for_embeddings if is_classifier else for_classifiers
    for name in for_other_task:
        if name in asked:
            raise ValueError(f"{name} in pooler_config is not for the task {config.tasks[0]!r}")
    return replace(
        config,
        defaults=defaults,
        logit_mean=checks.number("logit_mean", asked.get("logit_mean", 0), -1e30),
        logit_sigma=checks.number("logit_sigma", asked.get("logit_sigma", 1), 0, above=True),
    )
