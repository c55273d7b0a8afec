"""An embedding model's pooling config, read from its sentence-transformers files."""

import math
import reprlib
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.registry import native_model_class

MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each pooling mode, with its flag in older files. Several are concatenated in this order."""
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_CAUSAL_LM_NAMES = {"GPT2Model": "GPT2LMHeadModel", "Gemma3TextModel": "Gemma3ForCausalLM"}
"""For the headless architectures whose causal LM is not named `...ForCausalLM`."""

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = (
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
)
"""The first of these that is not empty is used."""

# A module's settings are arguments of its class. Each table has those that we understand, with
# the one value that we support, or with _ANY.
_ANY = object()
_TRANSFORMER_SETTINGS = {
    "max_seq_length": _ANY,
    "do_lower_case": _ANY,
    "model_kwargs": _ANY,
    "processor_kwargs": _ANY,
    "config_kwargs": _ANY,
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "processing_kwargs": {},
    "backend": _ANY,
    "unpad_inputs": _ANY,
    # Only encode_query and encode_document read these.
    "query_length": _ANY,
    "document_length": _ANY,
    "query_expansion": _ANY,
}
_NESTED_SETTINGS = {
    "model_kwargs": ("dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
    "processor_kwargs": ("model_max_length", "padding_side"),
    "config_kwargs": ("use_cache",),
}
_OLDER_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_POOLING_SETTINGS = dict.fromkeys(
    ["embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"], _ANY
) | dict.fromkeys(MODES.values(), _ANY)
_NORMALIZE_SETTINGS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}
_ADVICE = "to prepare texts and vectors yourself, pass a pooler_config with the pooling_type"


@dataclass(frozen=True)
class PoolingConfig:
    """How texts are prepared for the model, and how its hidden states become a vector."""

    modes: tuple[str, ...]
    """Keys of `MODES`."""
    normalize: bool = True
    prefix: str = ""
    """The default prompt, which goes before every text."""
    lower_case: bool = False
    max_seq_length: int | None = None
    """sentence-transformers' limit on a text's tokens."""
    reason: str = "there is no modules.json"
    """Where these settings came from, for the log."""
    truncate_dim: int | None = None
    normalize_before_truncation: bool = False
    """A Normalize module runs before `truncate_dim` applies, so the result's norm is below 1."""


def read_pooling_config(
    checkpoint: Checkpoint, is_encoder: bool, asked: dict[str, Any]
) -> PoolingConfig:
    """`asked` is `pooler_config`. With a `pooling_type`, the files are not read."""
    for name in asked:
        checks.choice("a key of pooler_config", name, ["pooling_type", "normalize"])
    pooling_type = asked.get("pooling_type")
    if pooling_type is not None:
        mode = _POOLING_TYPES[checks.choice("pooling_type", pooling_type, _POOLING_TYPES)]
        config = PoolingConfig((mode,), reason="asked for")
    else:
        default = PoolingConfig(("cls" if is_encoder else "lasttoken",))
        config = _read_sentence_transformers_files(checkpoint) or default
    normalize = asked.get("normalize")
    if normalize is not None:
        config = replace(
            config,
            normalize=checks.flag("normalize", normalize),
            normalize_before_truncation=False,
            reason="asked for",
        )
    return config


def as_embedding_config(fields: dict[str, Any]) -> dict[str, Any]:
    """config.json's fields, changed so that a decoder loads with or without a saved LM head.

    A headless architecture gets its causal LM's name too. The head is tied, so it takes no memory.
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
        if name.endswith("Model"):
            names.append(_CAUSAL_LM_NAMES.get(name, name.removesuffix("Model") + "ForCausalLM"))
    return fields | {"architectures": names, "tie_word_embeddings": True}


def _read_sentence_transformers_files(checkpoint: Checkpoint) -> PoolingConfig | None:
    modules = checkpoint.read_json("modules.json", list)
    if modules is None:
        return None
    model = checkpoint.read_json(_MODEL_FILE) or {}
    model_type = model.get("model_type", "SentenceTransformer")
    checks.choice(f"model_type in {_MODEL_FILE}", model_type, ["SentenceTransformer"])
    pooling_file, *normalize_files = _module_files(modules)

    pooling = checkpoint.read_json(pooling_file)
    if pooling is None:
        raise ValueError(f"{checkpoint.name!r} lacks {pooling_file}; download or copy it again")
    _check_settings(pooling_file, pooling, _POOLING_SETTINGS)
    for file in normalize_files:
        if checkpoint.find(file, required_offline=False):  # older versions never asked for it
            _check_settings(file, checkpoint.read_json(file), _NORMALIZE_SETTINGS)
    modes = _pooling_modes(pooling)

    prefix = _default_prompt(model)
    if prefix and not pooling.get("include_prompt", True) and modes != ("lasttoken",):
        raise ValueError(
            f"a default prompt that {pooling_file} leaves out of the pooling is not supported"
        )
    truncate_dim = model.get("truncate_dim")
    if truncate_dim is not None:
        checks.integer(f"truncate_dim in {_MODEL_FILE}", truncate_dim, 1)

    transformer = _transformer_settings(checkpoint)
    return PoolingConfig(
        modes=modes,
        normalize=bool(normalize_files),
        prefix=prefix,
        lower_case=bool(transformer.get("do_lower_case")),
        max_seq_length=_max_seq_length(checkpoint, transformer),
        reason="the checkpoint's",
        truncate_dim=truncate_dim,
        normalize_before_truncation=bool(normalize_files and truncate_dim),
    )


def _module_files(modules: list[Any]) -> list[str]:
    """The config files of the Pooling module and, if there is one, of the Normalize module."""
    kinds = []
    paths = []
    for entry in modules:
        module = checks.mapping("an entry of modules.json", entry)
        kind = str(module.get("type"))
        # Any other package is the checkpoint's own code, whatever it calls its classes.
        is_built_in = kind.startswith("sentence_transformers.")
        kinds.append(kind.rpartition(".")[2] if is_built_in else kind)
        paths.append(PurePosixPath(checks.text("a path in modules.json", module.get("path"))))
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(
            f"modules.json lists {', '.join(kinds) or 'nothing'}; only sentence-transformers' "
            "Transformer, its Pooling and a Normalize are supported"
        )
    if paths[0].parts:
        raise ValueError(
            f"modules.json has the Transformer in the subfolder {paths[0]}, which is not "
            "supported; load the model with sentence-transformers and save it again"
        )
    for path in paths:
        if path.is_absolute() or ".." in path.parts:
            checks.refuse("a path in modules.json", "inside the checkpoint", str(path))
    return [str(path / "config.json") for path in paths[1:]]


def _transformer_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    for file in _TRANSFORMER_FILES:
        settings = checkpoint.read_json(file)
        if settings:
            break
    else:
        return {}
    for older, newer in _OLDER_NAMES.items():
        if older in settings:
            settings[newer] = settings.pop(older)
    if "message" in checks.mapping("modality_config", settings.get("modality_config") or {}):
        raise ValueError(f"{file} puts texts through a chat template; {_ADVICE}")
    _check_settings(file, settings, _TRANSFORMER_SETTINGS)
    for name, known in _NESTED_SETTINGS.items():
        nested = checks.mapping(f"{name} in {file}", settings.get(name) or {})
        # sentence-transformers never takes trust_remote_code from a file either.
        supported = dict.fromkeys([*known, "trust_remote_code"], _ANY)
        _check_settings(f"{name} in {file}", nested, supported)
    return settings


def _check_settings(where: str, settings: dict[str, Any], supported: dict[str, Any]) -> None:
    for name, value in settings.items():
        wanted = supported.get(name)
        if value is not None and wanted is not _ANY and value != wanted:
            raise ValueError(
                f"{where} has {name}={reprlib.repr(value)}, which is not supported; {_ADVICE}"
            )


def _max_seq_length(checkpoint: Checkpoint, transformer: dict[str, Any]) -> int | None:
    """None means that only the model's own maximum length applies."""
    length = (transformer.get("processor_kwargs") or {}).get("model_max_length")
    if length is None:
        length = transformer.get("max_seq_length")
    if length is None:
        tokenizer = checkpoint.read_json("tokenizer_config.json") or {}
        length = tokenizer.get("model_max_length", tokenizer.get("max_len"))
    if length is None or length == math.inf:
        return None
    return int(checks.number("max_seq_length", length, 2))


def _pooling_modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in MODES.items() if pooling.get(flag)]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else checks.listed("pooling_mode", stated)
    return tuple(checks.choice("pooling_mode", mode, MODES) for mode in modes)


def _default_prompt(config: dict[str, Any]) -> str:
    name = config.get("default_prompt_name")
    if name is None:
        return ""
    prompts = {"query": "", "document": ""} | checks.mapping("prompts", config.get("prompts", {}))
    checks.choice("default_prompt_name", name, prompts)
    return checks.text("a prompt", prompts[name] or "")
