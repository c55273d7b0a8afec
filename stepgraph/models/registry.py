"""The model registry: finds the model class for a config's `architectures`, and builds it."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch

from stepgraph.config import checks
from stepgraph.models.backbone import Backbone, is_built_in
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.bert import Bert, DistilBert, Roberta
from stepgraph.models.families.cohere_asr.model import CohereAsr
from stepgraph.models.families.deepseek import DeepSeekV2, DeepSeekV3
from stepgraph.models.families.deepseek_v4.model import DeepSeekV4
from stepgraph.models.families.deepseek_v32 import DeepSeekV32
from stepgraph.models.families.gemma import Gemma2, Gemma3
from stepgraph.models.families.gemma4 import Gemma4, Gemma4Unified
from stepgraph.models.families.glm4_moe import Glm4MoE
from stepgraph.models.families.gpt2 import GPT2
from stepgraph.models.families.gpt_oss import GptOss
from stepgraph.models.families.granite import GraniteMoE
from stepgraph.models.families.granite_hybrid import GraniteMoEHybrid
from stepgraph.models.families.lfm2 import LFM2
from stepgraph.models.families.llama import Llama
from stepgraph.models.families.mamba import Mamba, Mamba2
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.families.mistral3 import Ministral3, Mistral3
from stepgraph.models.families.mixtral import Mixtral
from stepgraph.models.families.modernbert import ModernBert
from stepgraph.models.families.mpnet import MPNet
from stepgraph.models.families.nemotron_h import NemotronH
from stepgraph.models.families.opt import OPT
from stepgraph.models.families.qwen import Qwen2, Qwen3
from stepgraph.models.families.qwen3_5 import Qwen35, Qwen35MoE
from stepgraph.models.families.qwen3_next import Qwen3Next
from stepgraph.models.families.qwen_moe import Qwen2MoE, Qwen3MoE
from stepgraph.models.families.qwen_vl import (
    Qwen3VLMoEText,
    Qwen3VLText,
    Qwen25VLText,
    with_tower,
)
from stepgraph.models.families.vision_language import Idefics3, Llava, TiledModel
from stepgraph.models.families.whisper.model import Whisper
from stepgraph.models.layers.attention import CachedLayer
from stepgraph.models.layers.recurrent import RecurrentLayer

ENTRY_POINT_GROUP = "stepgraph.models"

_ENCODERS: dict[str, type[Backbone]] = {
    "Bert": Bert,
    "DistilBert": DistilBert,
    "ModernBert": ModernBert,
    "MPNet": MPNet,
    "Roberta": Roberta,
    "XLMRoberta": Roberta,
}
_architectures: dict[str, type[Backbone]] = {
    "DeepseekV2ForCausalLM": DeepSeekV2,
    "DeepseekV3ForCausalLM": DeepSeekV3,
    "DeepseekV32ForCausalLM": DeepSeekV32,
    "DeepseekV4ForCausalLM": DeepSeekV4,
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4Unified,
    "Gemma4UnifiedForConditionalGeneration": Gemma4Unified,
    "Glm4MoeForCausalLM": Glm4MoE,
    "GPT2LMHeadModel": GPT2,
    "GptOssForCausalLM": GptOss,
    "GraniteMoeForCausalLM": GraniteMoE,
    "GraniteMoeHybridForCausalLM": GraniteMoEHybrid,
    "HF_ColBERT": Bert,
    "Idefics3ForConditionalGeneration": Idefics3,
    "Lfm2ForCausalLM": LFM2,
    "LlamaForCausalLM": Llama,
    "LlavaForConditionalGeneration": Llava,
    "Mamba2ForCausalLM": Mamba2,
    "MambaForCausalLM": Mamba,
    "Ministral3ForCausalLM": Ministral3,
    "MinistralForCausalLM": Mistral,
    "Mistral3ForConditionalGeneration": Mistral3,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "NemotronHForCausalLM": NemotronH,
    "OPTForCausalLM": OPT,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen2MoeForCausalLM": Qwen2MoE,
    "Qwen2_5_VLForConditionalGeneration": Qwen25VLText,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3MoE,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3VLForConditionalGeneration": Qwen3VLText,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VLMoEText,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "Qwen3_5MoeForCausalLM": Qwen35MoE,
    "Qwen3_5MoeForConditionalGeneration": Qwen35MoE,
    "WhisperForConditionalGeneration": Whisper,
    "CohereAsrForConditionalGeneration": CohereAsr,
} | {
    family + head: model_class
    for family, model_class in _ENCODERS.items()
    for head in ("Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
}
_MODEL_TYPES = {
    "bert": "BertModel",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "deepseek_v4": "DeepseekV4ForCausalLM",
    "distilbert": "DistilBertModel",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_text": "Gemma4ForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_oss": "GptOssForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "idefics3": "Idefics3ForConditionalGeneration",
    "lfm2": "Lfm2ForCausalLM",
    "llama": "LlamaForCausalLM",
    "llava": "LlavaForConditionalGeneration",
    "mamba": "MambaForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral": "MistralForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "mixtral": "MixtralForCausalLM",
    "modernbert": "ModernBertModel",
    "mpnet": "MPNetModel",
    "nemotron_h": "NemotronHForCausalLM",
    "opt": "OPTForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "roberta": "RobertaModel",
    "whisper": "WhisperForConditionalGeneration",
    "cohere_asr": "CohereAsrForConditionalGeneration",
    "xlm-roberta": "XLMRobertaModel",
}


def register_model(architecture: str, model_class: type[CausalLM]) -> None:
    """Run checkpoints that name `architecture` in their config.json with `model_class`."""
    if not (isinstance(model_class, type) and issubclass(model_class, CausalLM)):
        raise TypeError(f"model_class must be a subclass of CausalLM, not {model_class!r}")
    _architectures[architecture] = model_class


def _register_installed(architectures: list[Any]) -> None:
    """Packages name their classes by architecture. Looking takes time, so a known one does not."""
    names = [str(name) for name in architectures]
    if names and _first_known_class(names) is None:
        for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
            if entry_point.name in names:
                register_model(entry_point.name, entry_point.load())


def registered_models() -> dict[str, type[Backbone]]:
    """The classes that users have registered, by architecture."""
    return {name: cls for name, cls in _architectures.items() if not is_built_in(cls)}


def architectures_of(fields: dict[str, Any]) -> list[str]:
    """The architectures that transformers would load this config as, going by `model_type`.

    An unknown name is kept, since it may mean another head or the checkpoint's own code.
    """
    stated = checks.listed("architectures in config.json", fields.get("architectures") or [])
    _register_installed(stated)
    if any(str(name) in registered_models() for name in stated):
        return stated
    names = [_canonical_name(str(name)) for name in stated]
    named_class = _first_known_class(names)
    model_type = str(fields.get("model_type") or "")
    has_remote_code = bool(fields.get("auto_map"))

    if names and named_class is None:
        if has_remote_code or not names[0].endswith("ForCausalLM"):
            return names
        decoders = _transformers_decoders()
        if names[0] not in decoders.values():
            return names
        return [decoders.get(model_type, names[0])]

    name_from_type = _MODEL_TYPES.get(model_type)
    is_encoder = named_class is not None and named_class.is_encoder
    if name_from_type is None and model_type and not (has_remote_code or is_encoder):
        name_from_type = _transformers_decoders().get(model_type)
    if name_from_type is None:
        return names
    if named_class and _architectures.get(name_from_type) is named_class:
        return names
    return [name_from_type]


def _canonical_name(architecture: str) -> str:
    """Drop the prefix that FSDP adds, and correct the case, as in "LLaMAForCausalLM"."""
    architecture = architecture.removeprefix("FSDP")
    spellings = {name.lower(): name for name in _architectures}
    return spellings.get(architecture.lower(), architecture)


def _first_known_class(architectures: list[str]) -> type[Backbone] | None:
    for name in architectures:
        if name in _architectures:
            return _architectures[name]
    return None


def _transformers_decoders() -> Mapping[str, str]:
    """Architectures by `model_type`. The import takes seconds, so built-in families avoid it."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def native_model_class(config: ModelConfig) -> type[Backbone] | None:
    """The built-in or registered class for this config, if there is one."""
    names = checks.listed("architectures in config.json", config.get("architectures", []))
    _register_installed(names)
    model_class = _first_known_class(names)
    if model_class and issubclass(model_class, TiledModel):
        return model_class.with_decoder(config)
    if model_class is Mistral3:
        return Mistral3.with_decoder(config)
    return model_class and with_tower(model_class, config)


def find_model_class(config: ModelConfig, model_impl: str) -> type[Backbone]:
    """The class to run: a native one, or else the bridge to transformers' code."""
    native = None if model_impl == "transformers" else native_model_class(config)
    if native and not (model_impl == "auto" and _needs_transformers_rope(native, config)):
        return native
    if model_impl in ("auto", "transformers"):
        from stepgraph.models.families.bridge.model import TransformersModel, implements

        if any(map(implements, config.get("architectures", []))):
            return TransformersModel
    raise _unsupported_error(config, model_impl)


def _needs_transformers_rope(model_class: type[Backbone], config: ModelConfig) -> bool:
    is_dense = model_class in (Llama, Mistral, Ministral3, Qwen2, Qwen3, Gemma2)
    return is_dense and config.rope["rope_type"] == "longrope"


def _unsupported_error(config: ModelConfig, model_impl: str) -> ValueError:
    names = config.get("architectures", [])
    problem = f"architecture {names[0]!r} is not supported" if names else "no architecture is named"
    condition = "" if model_impl == "auto" else f" with model_impl={model_impl!r}"
    return ValueError(
        f"{problem}{condition} (config.json, 'architectures'). Use a checkpoint of "
        f"{', '.join(sorted(_architectures))} or of a dense decoder in transformers, or add a "
        "class with stepgraph.register_model"
    )


def build_model(model_class: type[Backbone], config: ModelConfig) -> Backbone:
    """Build the model without loading its weights."""
    with torch.random.fork_rng(devices=[]):  # torch's layers use the RNG to initialize weights
        return model_class(config).eval().requires_grad_(False)  # type: ignore[call-arg]


def cached_layers(model: Backbone) -> list[CachedLayer]:
    """The model's layers that use the KV cache."""
    return [module for module in model.modules() if isinstance(module, CachedLayer)]


def recurrent_layers(model: Backbone) -> list[RecurrentLayer]:
    return [module for module in model.modules() if isinstance(module, RecurrentLayer)]
