"""Reading the files that sentence-transformers saves beside a model, in old and new layouts."""

import math
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from torch import Tensor

from stepgraph.config import checks
from stepgraph.models.families.classifiers import numbered_labels
from stepgraph.models.layers.task_head import DenseSpec, LayerNormSpec, LayerSpec, NormalizeSpec
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.colbert import is_pylate, multi_vector_settings, with_pylate_settings
from stepgraph.models.loading.weight_files import read_weights
from stepgraph.models.pooling import DOCUMENT, QUERY, LabelTokens, PoolingConfig

MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each pooling mode, with its flag in older files. Several are concatenated in this order."""

_MODEL_FILE = "config_sentence_transformers.json"
_MODEL_TYPES = ("SentenceTransformer", "CrossEncoder", "MultiVectorEncoder", "ColBERT")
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
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ACTIVATIONS = {
    "Identity": "identity",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
_TOKENS = "token_embeddings"
_POOLED = "sentence_embedding"
_OUTPUTS_OF_TASK = {
    "feature-extraction": ("last_hidden_state", _TOKENS),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
"""What a Transformer module takes from the model, and what it calls that."""

# A module's settings are arguments of its class. Each table has those that we understand, with
# the one value that we support, or with _ANY.
_ANY = object()
_TRANSFORMER_SETTINGS = {
    "max_seq_length": _ANY,
    "do_lower_case": _ANY,
    "model_kwargs": _ANY,
    "processor_kwargs": _ANY,
    "config_kwargs": _ANY,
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
_POOLING_SETTINGS = ("embedding_dimension", "word_embedding_dimension", "pooling_mode")
_DENSE_SETTINGS = ("in_features", "out_features", "bias", "activation_function", "use_residual")
_MODULE_SETTINGS: dict[str, dict[str, Any]] = {
    "Dense": dict.fromkeys(_DENSE_SETTINGS, _ANY),
    "Dropout": {"dropout": _ANY},
    "LayerNorm": {"dimension": _ANY},
    "LogitScore": {"true_token_id": _ANY, "false_token_id": _ANY},
    "MultiVectorMask": {"skiplist_words": _ANY, "skiplist_tasks": _ANY, "keep_only_token_ids": []},
    "Normalize": {},
    "Pooling": dict.fromkeys([*_POOLING_SETTINGS, "include_prompt", *MODES.values()], _ANY),
}
_ADVICE = "to prepare texts and vectors yourself, pass a pooler_config with the pooling_type"


class _Module(NamedTuple):
    kind: str
    folder: str
    settings: dict[str, Any]

    def check(self, reads: str, writes: str | None = None) -> None:
        """Its settings, and that it takes the result of the module before it."""
        names = {"module_input_name": reads, "module_output_name": writes or reads}
        _check_settings(
            f"{self.folder}/config.json", self.settings, _MODULE_SETTINGS[self.kind] | names
        )


def read_sentence_transformers(checkpoint: Checkpoint) -> PoolingConfig | None:
    """None without a modules.json. The result has no tasks if the model's own head is the last."""
    entries = checkpoint.read_json("modules.json", list)
    if entries is None:
        return None
    model = checkpoint.read_json(_MODEL_FILE) or {}
    model_type = model.get("model_type", "SentenceTransformer")
    checks.choice(f"model_type in {_MODEL_FILE}", model_type, _MODEL_TYPES)
    modules = _read_modules(checkpoint, entries)
    kinds = [module.kind for module in modules]
    is_cross_encoder = model_type == "CrossEncoder"

    task = "feature-extraction"
    if is_cross_encoder and "Pooling" not in kinds:
        task = "text-generation" if kinds else "sequence-classification"
    transformer, template_kwargs = _transformer_settings(checkpoint, task, is_cross_encoder)
    prompts, default_prompt_name = _prompts(model)
    config = PoolingConfig(
        reason="the checkpoint's",
        prompts=prompts,
        default_prompt_name=default_prompt_name,
        lower_case=bool(transformer.get("do_lower_case")),
        max_seq_length=_max_seq_length(checkpoint, transformer),
        pair_template_kwargs=template_kwargs,
        weight_folders=tuple(x.folder for x in modules if x.kind in ("Dense", "LayerNorm")),
    )
    if is_cross_encoder:
        return _cross_encoder(config, modules, model)
    if model.get("truncate_dim") is not None:
        truncate_dim = checks.integer(f"truncate_dim in {_MODEL_FILE}", model["truncate_dim"], 1)
        config = replace(config, truncate_dim=truncate_dim)
    if model_type == "MultiVectorEncoder" or is_pylate(model):
        return _multi_vector_encoder(config, modules, model, transformer)
    return _sentence_transformer(config, modules, model)


def module_weights(
    checkpoint: Checkpoint, folders: tuple[str, ...]
) -> Iterator[tuple[str, Tensor]]:
    """The weights in modules' folders, with the folder before each one's name."""
    for folder in folders:
        found = (checkpoint.find(f"{folder}/{x}", required_offline=False) for x in _WEIGHT_FILES)
        path = next(filter(None, found), None)
        if path is None:
            raise _lacks(checkpoint, f"{folder}/{_WEIGHT_FILES[0]}")
        for name, tensor in read_weights(path):
            yield f"{folder}.{name}", tensor


def activation_of_class(where: str, name: Any) -> str:
    """Our name for one such as "torch.nn.modules.activation.Tanh". Nothing is imported."""
    package, _, class_name = str(name).rpartition(".")
    if not package.startswith("torch.nn") or class_name not in _ACTIVATIONS:
        checks.refuse(where, f"one of torch.nn's {', '.join(_ACTIVATIONS)}", name)
    return _ACTIVATIONS[class_name]


def tokenizer_limit(checkpoint: Checkpoint) -> int | None:
    """None means that only the model's own maximum length applies."""
    tokenizer = checkpoint.read_json("tokenizer_config.json") or {}
    return _as_length(tokenizer.get("model_max_length", tokenizer.get("max_len")))


def _sentence_transformer(
    config: PoolingConfig, modules: list[_Module], model: dict[str, Any]
) -> PoolingConfig:
    config = _with_pooling(config, modules)
    layers, normalize = _without_last_normalize(config.pooled_layers)
    similarities = ["cosine", "dot", "dot_product", "euclidean", "manhattan"]
    similarity = model.get("similarity_fn_name") or "cosine"
    checks.choice("similarity_fn_name", similarity, similarities)
    return replace(
        config,
        pooled_layers=layers,
        normalize=normalize,
        normalize_before_truncation=bool(normalize and config.truncate_dim),
        similarity=similarity.removesuffix("_product"),
    )


def _cross_encoder(
    config: PoolingConfig, modules: list[_Module], model: dict[str, Any]
) -> PoolingConfig:
    if stated := model.get("activation_fn"):
        activation = activation_of_class(f"activation_fn in {_MODEL_FILE}", stated)
        config = replace(config, activation=activation)
    if not modules:
        return replace(config, tasks=())
    last = modules[-1]
    if last.kind == "LogitScore" and len(modules) == 1:
        last.check("causal_logits")
        ids = [last.settings.get("false_token_id"), last.settings.get("true_token_id")]
        ids = ids[1:] if ids[0] is None else ids
        tokens = tuple(checks.integer("a token id of LogitScore", x, 0) for x in ids)
        label_tokens = LabelTokens(tokens, is_difference=len(tokens) == 2)
        tasks = ("classify", "token_classify")
        return replace(config, tasks=tasks, labels=numbered_labels(1), label_tokens=label_tokens)
    if last.kind != "Dense":
        raise _bad_order(modules)
    last.check(_POOLED, writes="scores")
    config = _with_pooling(config, modules[:-1])
    classifier = _dense(last)
    return replace(
        config,
        tasks=("classify",),
        pooled_layers=(*config.pooled_layers, classifier),
        labels=numbered_labels(last.settings["out_features"]),
    )


def _multi_vector_encoder(
    config: PoolingConfig,
    modules: list[_Module],
    model: dict[str, Any],
    transformer: dict[str, Any],
) -> PoolingConfig:
    masks = [module for module in modules if module.kind == "MultiVectorMask"]
    if len(masks) > 1:
        raise _bad_order(modules)
    for mask in masks:
        mask.check(_TOKENS)
    others = [module for module in modules if module not in masks]
    layers, normalize = _without_last_normalize(_layers(others, _TOKENS, modules))
    config = replace(
        config,
        tasks=("token_embed",),
        token_layers=layers,
        normalize=normalize or bool(config.truncate_dim),
        late_interaction=multi_vector_settings(transformer, masks[0].settings if masks else {}),
        similarity="meanmaxsim" if model.get("similarity_fn_name") == "meanmaxsim" else "maxsim",
    )
    if is_pylate(model):
        config = with_pylate_settings(config, model)
    assert config.late_interaction
    # PyLate saves the length that it used last, which may be a query's.
    lengths = [config.late_interaction.max_tokens(role) or 0 for role in (QUERY, DOCUMENT)]
    longest = config.max_seq_length and max(config.max_seq_length, *lengths)
    return replace(config, max_seq_length=longest)


def _with_pooling(config: PoolingConfig, modules: list[_Module]) -> PoolingConfig:
    kinds = [module.kind for module in modules]
    if "Pooling" not in kinds:
        raise _bad_order(modules)
    index = kinds.index("Pooling")
    pooling = modules[index]
    pooling.check(_TOKENS, writes=_POOLED)
    return replace(
        config,
        token_layers=_layers(modules[:index], _TOKENS, modules),
        modes=_pooling_modes(pooling.settings),
        pools_prompt=bool(pooling.settings.get("include_prompt", True)),
        pooled_layers=_layers(modules[index + 1 :], _POOLED, modules),
    )


def _layers(modules: list[_Module], reads: str, chain: list[_Module]) -> tuple[LayerSpec, ...]:
    """`reads` is the name of what they change. `chain` is for an error's message."""
    layers: list[LayerSpec] = []
    for module in modules:
        module.check(reads)
        if module.kind == "Dense":
            layers.append(_dense(module))
        elif module.kind == "LayerNorm" and reads == _POOLED:
            layers.append(LayerNormSpec(f"{module.folder}.norm"))
        elif module.kind == "Normalize":
            layers.append(NormalizeSpec())
        elif module.kind != "Dropout":
            raise _bad_order(chain)
    return tuple(layers)


def _dense(module: _Module) -> DenseSpec:
    settings = module.settings
    where = f"in {module.folder}/config.json"
    activation = settings.get("activation_function", "torch.nn.Tanh")
    return DenseSpec(
        name=f"{module.folder}.linear",
        out_features=checks.integer(f"out_features {where}", settings.get("out_features"), 1),
        bias=bool(settings.get("bias", True)),
        activation=activation_of_class(f"activation_function {where}", activation),
        residual=f"{module.folder}.residual" if settings.get("use_residual") else None,
    )


def _without_last_normalize(layers: tuple[LayerSpec, ...]) -> tuple[tuple[LayerSpec, ...], bool]:
    """A request may turn that one off, or truncate before it. Also whether there was one."""
    if layers and isinstance(layers[-1], NormalizeSpec):
        return layers[:-1], True
    return layers, False


def _read_modules(checkpoint: Checkpoint, entries: list[Any]) -> list[_Module]:
    """Those after the Transformer."""
    kinds = []
    paths = []
    for entry in entries:
        module = checks.mapping("an entry of modules.json", entry)
        kind = str(module.get("type"))
        # Any other package is the checkpoint's own code, whatever it calls its classes.
        is_known = kind.startswith(("sentence_transformers.", "pylate.models.Dense"))
        kinds.append(kind.rpartition(".")[2] if is_known else kind)
        paths.append(PurePosixPath(checks.text("a path in modules.json", module.get("path"))))
    if kinds[:1] != ["Transformer"] or not _MODULE_SETTINGS.keys() >= set(kinds[1:]):
        raise ValueError(
            f"modules.json lists {', '.join(kinds) or 'nothing'}; only sentence-transformers' "
            f"Transformer is supported, and after it {', '.join(_MODULE_SETTINGS)}"
        )
    if paths[0].parts:
        raise ValueError(
            f"modules.json has the Transformer in the subfolder {paths[0]}, which is not "
            "supported; load the model with sentence-transformers and save it again"
        )
    modules = []
    for kind, path in zip(kinds[1:], paths[1:], strict=True):
        if path.is_absolute() or ".." in path.parts:
            checks.refuse("a path in modules.json", "inside the checkpoint", str(path))
        file = str(path / "config.json")
        is_optional = kind == "Normalize"  # older versions never asked for its file
        settings = checkpoint.read_json(file, required_offline=not is_optional)
        if settings is None and not is_optional:
            raise _lacks(checkpoint, file)
        modules.append(_Module(kind, str(path), settings or {}))
    return modules


def _transformer_settings(
    checkpoint: Checkpoint, task: str, takes_pairs: bool
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Also the variables of the chat template, if pairs go through it."""
    for file in _TRANSFORMER_FILES:
        settings = checkpoint.read_json(file)
        if settings:
            break
    else:
        return {}, None
    for older, newer in _OLDER_NAMES.items():
        if older in settings:
            settings[newer] = settings.pop(older)
    model_output, module_output = _OUTPUTS_OF_TASK[task]
    text = {"method": "forward", "method_output_name": model_output}
    supported = _TRANSFORMER_SETTINGS | {
        "transformer_task": task,
        "modality_config": {"text": text},
        "module_output_name": module_output,
    }
    template_kwargs = None
    if "message" in checks.mapping("modality_config", settings.get("modality_config") or {}):
        if not takes_pairs:
            raise ValueError(f"{file} puts texts through a chat template; {_ADVICE}")
        processing = checks.mapping("processing_kwargs", settings.get("processing_kwargs") or {})
        template_kwargs = checks.mapping("chat_template", processing.pop("chat_template", {}))
        settings["processing_kwargs"] = processing
        supported["modality_config"] = {"text": text, "message": text | {"format": "flat"}}
    _check_settings(file, settings, supported)
    for name, known in _NESTED_SETTINGS.items():
        nested = checks.mapping(f"{name} in {file}", settings.get(name) or {})
        # sentence-transformers never takes trust_remote_code from a file either.
        _check_settings(
            f"{name} in {file}", nested, dict.fromkeys([*known, "trust_remote_code"], _ANY)
        )
    return settings, template_kwargs


def _check_settings(where: str, settings: dict[str, Any], supported: dict[str, Any]) -> None:
    for name, value in settings.items():
        wanted = supported.get(name)
        if value is not None and wanted is not _ANY and value != wanted:
            raise ValueError(
                f"{where} has {name}={reprlib.repr(value)}, which is not supported; {_ADVICE}"
            )


def _max_seq_length(checkpoint: Checkpoint, transformer: dict[str, Any]) -> int | None:
    length = (transformer.get("processor_kwargs") or {}).get("model_max_length")
    if length is None:
        length = transformer.get("max_seq_length")
    return tokenizer_limit(checkpoint) if length is None else _as_length(length)


def _as_length(length: Any) -> int | None:
    if length is None or length == math.inf:
        return None
    return int(checks.number("max_seq_length", length, 2))


def _pooling_modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in MODES.items() if pooling.get(flag)]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else checks.listed("pooling_mode", stated)
    return tuple(checks.choice("pooling_mode", mode, MODES) for mode in modes)


def _prompts(model: dict[str, Any]) -> tuple[dict[str, str], str | None]:
    """By name, and the name of the default one."""
    stated = {QUERY: "", DOCUMENT: ""} | checks.mapping("prompts", model.get("prompts") or {})
    prompts = {name: checks.text("a prompt", text or "") for name, text in stated.items()}
    default = model.get("default_prompt_name")
    return prompts, default and checks.choice("default_prompt_name", default, prompts)


def _bad_order(modules: list[_Module]) -> ValueError:
    kinds = ", ".join(["Transformer", *(module.kind for module in modules)])
    return ValueError(f"modules.json lists {kinds}, which make no result that we know; {_ADVICE}")


def _lacks(checkpoint: Checkpoint, file: str) -> ValueError:
    return ValueError(f"{checkpoint.name!r} lacks {file}; download or copy it again")
