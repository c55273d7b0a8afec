"""From a config's `architectures` to a model."""

import torch

from stepgraph import checks
from stepgraph.models.attention import CachedLayer
from stepgraph.models.bert import Bert, DistilBert, Roberta
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.deepseek import DeepSeekV2, DeepSeekV3
from stepgraph.models.gemma import Gemma2, Gemma3
from stepgraph.models.gpt2 import GPT2
from stepgraph.models.granite import GraniteMoE
from stepgraph.models.llama import Llama
from stepgraph.models.mistral import Mistral
from stepgraph.models.mixtral import Mixtral
from stepgraph.models.opt import OPT
from stepgraph.models.qwen import Qwen2, Qwen3
from stepgraph.models.qwen_moe import Qwen2MoE, Qwen3MoE
from stepgraph.models.vision import Idefics3, Llava, Seeing
from stepgraph.models.whisper import Whisper

_ENCODERS: dict[str, type[CausalLM]] = {
    "Bert": Bert,
    "DistilBert": DistilBert,
    "Roberta": Roberta,
    "XLMRoberta": Roberta,
}
_architectures: dict[str, type[CausalLM]] = {
    "DeepseekV2ForCausalLM": DeepSeekV2,
    "DeepseekV3ForCausalLM": DeepSeekV3,
    "Gemma2ForCausalLM": Gemma2,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": Gemma3,
    "GPT2LMHeadModel": GPT2,
    "GraniteMoeForCausalLM": GraniteMoE,
    "Idefics3ForConditionalGeneration": Idefics3,
    "LlamaForCausalLM": Llama,
    "LlavaForConditionalGeneration": Llava,
    "MistralForCausalLM": Mistral,
    "MixtralForCausalLM": Mixtral,
    "OPTForCausalLM": OPT,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen2MoeForCausalLM": Qwen2MoE,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3MoE,
    "WhisperForConditionalGeneration": Whisper,
} | {
    family + head: model_class
    for family, model_class in _ENCODERS.items()
    for head in ("Model", "ForMaskedLM")
}


def register_model(architecture: str, model_class: type[CausalLM]) -> None:
    """Run checkpoints that name `architecture` in their config.json with `model_class`."""
    if not (isinstance(model_class, type) and issubclass(model_class, CausalLM)):
        raise TypeError(f"model_class must be a subclass of CausalLM, not {model_class!r}")
    _architectures[architecture] = model_class


def registered_models() -> dict[str, type[CausalLM]]:
    """Those that are not our own."""
    return {k: x for k, x in _architectures.items() if not x.__module__.startswith("stepgraph.")}


def own_model_class(config: ModelConfig) -> type[CausalLM] | None:
    names = checks.listed("architectures in config.json", config.get("architectures", []))
    found = next((_architectures[name] for name in names if name in _architectures), None)
    return found.with_decoder(config) if found and issubclass(found, Seeing) else found


def bridge_class(config: ModelConfig) -> type[CausalLM] | None:
    """The class that runs transformers' code, if transformers has the architecture."""
    from stepgraph.models.bridge.model import TransformersModel, implements

    return TransformersModel if any(map(implements, config.get("architectures", []))) else None


def unsupported(config: ModelConfig, model_impl: str) -> ValueError:
    names = config.get("architectures", [])
    found = f"architecture {names[0]!r} is not supported" if names else "no architecture is named"
    under = "" if model_impl == "auto" else f" with model_impl={model_impl!r}"
    return ValueError(
        f"{found}{under} (config.json, 'architectures'). Use a checkpoint of "
        f"{', '.join(sorted(_architectures))} or of a dense decoder in transformers, or add a "
        "class with stepgraph.register_model"
    )


def build_model(model_class: type[CausalLM], config: ModelConfig) -> CausalLM:
    """The model without its weights."""
    with torch.random.fork_rng(devices=[]):  # torch's own layers draw initial weights
        return model_class(config).eval().requires_grad_(False)  # type: ignore[call-arg]


def cached_layers(model: CausalLM) -> list[CachedLayer]:
    layers = [module for module in model.modules() if isinstance(module, CachedLayer)]
    if not (layers or model.is_encoder):
        raise ValueError(f"{type(model).__name__} has no stepgraph Attention layer")
    return layers
