"""The heads of transformers' sequence and token classifiers, and of Qwen's reward models.

A classifier is its family's backbone with the layers that are described here.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.modernbert import ModernBert
from stepgraph.models.layers.basic import activation_name
from stepgraph.models.layers.task_head import DenseSpec, LayerNormSpec, LayerSpec
from stepgraph.pooling_params import PoolingParams

SEQUENCE = "ForSequenceClassification"
TOKEN = "ForTokenClassification"
_REWARD = "ForRewardModel"
_PROCESS_REWARD = "ForProcessRewardModel"
_HEADS = (SEQUENCE, TOKEN, _REWARD, _PROCESS_REWARD)

HEAD_FIELDS = frozenset({
    "sbert_ce_default_activation_function", "sentence_transformers", "token_classification_bias",
    # vLLM's, for decoder rerankers.
    "classifier_from_token", "is_original_qwen3_reranker", "method", "use_pad_token",
    "use_sep_token",
})  # fmt: skip
"""Fields of config.json that only a classifier reads, besides its labels and `problem_type`."""

_QWEN_STEP_TAG_ID = 151651  # <extra_0>
_MAX_LABELS = 2**22
# By family: the hidden layer of its sequence classifier, its activation, and the last layer.
_ROBERTA_HEAD = ("classifier.dense", "tanh", "classifier.out_proj")
_TWO_LAYER_HEADS = {
    "Bert": ("bert.pooler.dense", "tanh", "classifier"),
    "DistilBert": ("pre_classifier", "relu", "classifier"),
    "MPNet": _ROBERTA_HEAD,
    "Roberta": _ROBERTA_HEAD,
    "XLMRoberta": _ROBERTA_HEAD,
}
_WITHOUT_SCORE_LAYER = (*_TWO_LAYER_HEADS, "GPT2", "GPTNeoX")
"""The families whose token classifier calls its layer `classifier`."""


@dataclass(frozen=True)
class Classifier:
    layers: tuple[LayerSpec, ...]
    labels: tuple[str, ...]
    mode: str | None = None
    """How a prompt's hidden states are pooled. None for a classifier of tokens."""
    defaults: PoolingParams = field(default_factory=PoolingParams)


def split_classifier_name(architectures: Iterable[Any]) -> tuple[str, str] | None:
    """The family and the head, such as ("Bert", TOKEN), if the first architecture has one."""
    name = str(next(iter(architectures), "")).removeprefix("FSDP")
    for head in _HEADS:
        if name.endswith(head):
            return name.removesuffix(head), head
    return None


def read_classifier(config: ModelConfig) -> Classifier | None:
    """`config` is as the checkpoint states it."""
    name = split_classifier_name(config.get("architectures", []))
    if name is None:
        return None
    family, head = name
    if head in (_REWARD, _PROCESS_REWARD):
        return _reward_model(family, head)
    labels = _labels(config)
    if family == "ModernBert":
        return _modernbert_classifier(ModernBert.read_config(config), head, labels)
    if head == TOKEN:
        layer = "classifier" if family in _WITHOUT_SCORE_LAYER else "score"
        bias = config.get("token_classification_bias", True)
        return Classifier((DenseSpec(layer, len(labels), bias),), labels)
    if family in _TWO_LAYER_HEADS:
        hidden, activation, last = _TWO_LAYER_HEADS[family]
        layers = (DenseSpec(hidden, None, activation=activation), DenseSpec(last, len(labels)))
        return Classifier(layers, labels, "cls")
    return Classifier((DenseSpec("score", len(labels), bias=False),), labels, "lasttoken")


def numbered_labels(count: int) -> tuple[str, ...]:
    """transformers' names for labels that have none."""
    return tuple(f"LABEL_{index}" for index in range(count))


def _labels(config: ModelConfig) -> tuple[str, ...]:
    stated = checks.mapping("id2label", config.get("id2label", {}))
    count = checks.integer("num_labels", config.get("num_labels", len(stated) or 2), 1, _MAX_LABELS)
    if len(stated) != count:
        return numbered_labels(count)
    names = {str(index): str(name) for index, name in stated.items()}
    return tuple(names.get(str(index), name) for index, name in enumerate(numbered_labels(count)))


def _reward_model(family: str, head: str) -> Classifier:
    """Other families' checkpoints have such names too, for heads of their own code."""
    if family != "Qwen2":
        raise ValueError(f"architecture {family + head!r} is not supported; Qwen2{head} is")
    is_process = head == _PROCESS_REWARD
    count = 2 if is_process else 1
    layers = (DenseSpec("score.0", None, activation="relu"), DenseSpec("score.2", count))
    if is_process:
        defaults = PoolingParams(step_tag_id=_QWEN_STEP_TAG_ID)
    else:
        defaults = PoolingParams(use_activation=False)  # a reward is no probability
    return Classifier(layers, numbered_labels(count), defaults=defaults)


def _modernbert_classifier(config: ModelConfig, head: str, labels: tuple[str, ...]) -> Classifier:
    activation = activation_name(config.classifier_activation, "classifier_activation")
    layers = (
        DenseSpec("head.dense", None, config.classifier_bias, activation),
        LayerNormSpec("head.norm", config.norm_bias, config.norm_eps),
        DenseSpec("classifier", len(labels)),
    )
    mode = checks.choice("classifier_pooling", config.classifier_pooling, ["cls", "mean"])
    return Classifier(layers, labels, mode if head == SEQUENCE else None)
