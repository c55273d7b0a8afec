"""How a checkpoint makes one vector of a text, as sentence-transformers' files say."""

from dataclasses import dataclass, replace
from typing import Any

from stepgraph import checks
from stepgraph.models.checkpoint import Checkpoint

MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""With the flag for each in older files. Several are joined in this order."""
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


@dataclass(frozen=True)
class Recipe:
    modes: tuple[str, ...]
    normalize: bool = True
    prefix: str = ""
    lower_case: bool = False
    longest: int | None = None
    reason: str = "there is no modules.json"


def read_recipe(checkpoint: Checkpoint, is_encoder: bool, asked: dict[str, Any]) -> Recipe:
    """`asked` is `pooler_config`. With a `pooling_type`, the files are not read."""
    for name in asked:
        checks.choice("a key of pooler_config", name, ["pooling_type", "normalize"])
    if (kind := asked.get("pooling_type")) is not None:
        mode = _POOLING_TYPES[checks.choice("pooling_type", kind, _POOLING_TYPES)]
        recipe = Recipe((mode,), reason="asked for")
    else:
        recipe = _stated(checkpoint) or Recipe(("cls" if is_encoder else "lasttoken",))
    if (normalize := asked.get("normalize")) is not None:
        recipe = replace(recipe, normalize=checks.flag("normalize", normalize), reason="asked for")
    return recipe


def as_embedder(fields: dict[str, Any]) -> dict[str, Any]:
    """A decoder's config, whether or not it was saved with a head. Tied, that takes no room."""
    if fields.get("is_causal") is False or fields.get("use_bidirectional_attention"):
        raise ValueError("decoders that attend in both directions are not supported")
    names = checks.listed("architectures in config.json", fields.get("architectures") or [])
    heads = {"GPT2Model": "GPT2LMHeadModel", "Gemma3TextModel": "Gemma3ForCausalLM"}
    bare = (str(x) for x in names if str(x).endswith("Model"))
    names += [heads.get(x, x.removesuffix("Model") + "ForCausalLM") for x in bare]
    return fields | {"architectures": names, "tie_word_embeddings": True}


def _stated(checkpoint: Checkpoint) -> Recipe | None:
    modules = checkpoint.read_json("modules.json", list)
    if modules is None:
        return None
    modules = [checks.mapping("an entry of modules.json", module) for module in modules]
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ValueError(
            f"modules.json lists {', '.join(kinds) or 'nothing'}; only a Transformer, its Pooling "
            "and a Normalize are supported"
        )
    file = f"{checks.text('a path in modules.json', modules[1].get('path'))}/config.json"
    if (pooling := checkpoint.read_json(file)) is None:
        raise ValueError(f"{checkpoint.name!r} lacks {file}; download or copy it again")
    text = checkpoint.read_json("sentence_bert_config.json") or {}
    if "message" in (text.get("modality_config") or ()) or text.get("processing_kwargs"):
        raise ValueError(
            "sentence_bert_config.json puts texts through a chat template or processing_kwargs; "
            "prepare them yourself, and pass a pooler_config with the pooling_type"
        )
    tokenizer = checkpoint.read_json("tokenizer_config.json") or {}
    longest = text.get("max_seq_length") or tokenizer.get("model_max_length")
    prefix = _default_prompt(checkpoint.read_json("config_sentence_transformers.json") or {})
    if prefix and not pooling.get("include_prompt", True):
        raise ValueError(f"a default prompt that {file} leaves out of the pooling is not supported")
    return Recipe(
        _modes(pooling),
        kinds[-1] == "Normalize",
        prefix,
        bool(text.get("do_lower_case")),
        longest and int(checks.number("max_seq_length", longest, 2)),
        "the checkpoint's",
    )


def _modes(pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in MODES.items() if pooling.get(flag)]
    stated = pooling.get("pooling_mode") or flagged or "mean"
    modes = [stated] if isinstance(stated, str) else checks.listed("pooling_mode", stated)
    return tuple(checks.choice("pooling_mode", mode, MODES) for mode in modes)


def _default_prompt(config: dict[str, Any]) -> str:
    if (name := config.get("default_prompt_name")) is None:
        return ""
    prompts = checks.mapping("prompts", config.get("prompts"))
    return checks.text("a prompt", prompts[checks.choice("default_prompt_name", name, prompts)])
