"""From a config's `architectures` to a model."""

import torch

from stepgraph.models.config import ModelConfig
from stepgraph.models.gpt2 import GPT2
from stepgraph.models.layers import Attention, CausalLM
from stepgraph.models.llama import Llama
from stepgraph.models.mistral import Mistral
from stepgraph.models.opt import OPT
from stepgraph.models.qwen import Qwen2, Qwen3

_architectures: dict[str, type[CausalLM]] = {
    "GPT2LMHeadModel": GPT2,
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "OPTForCausalLM": OPT,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
}


def register_model(architecture: str, model_class: type[CausalLM]) -> None:
    """Run checkpoints that name `architecture` in their config.json with `model_class`."""
    if not (isinstance(model_class, type) and issubclass(model_class, CausalLM)):
        raise TypeError(f"model_class must be a subclass of CausalLM, not {model_class!r}")
    _architectures[architecture] = model_class


def find_model_class(config: ModelConfig) -> type[CausalLM]:
    if scheme := config.get("quantization_config"):
        method = scheme.get("quant_method", "an unnamed method")
        raise ValueError(f"the checkpoint is quantized with {method}; use an unquantized one")
    names = config.get("architectures", [])
    for name in names:
        if name in _architectures:
            return _architectures[name]
    found = f"architecture {names[0]!r} is not supported" if names else "no architecture is named"
    raise ValueError(
        f"{found} (config.json, 'architectures'). Use a checkpoint of "
        f"{', '.join(sorted(_architectures))}, or add a class with stepgraph.register_model"
    )


def build_model(model_class: type[CausalLM], config: ModelConfig) -> CausalLM:
    """The model without its weights."""
    with torch.random.fork_rng(devices=[]):  # torch's own layers draw initial weights
        model = model_class(config).eval().requires_grad_(False)
    layers = attention_layers(model)
    if not layers:
        raise ValueError(f"{model_class.__name__} has no stepgraph Attention layer")
    for index, layer in enumerate(layers):
        layer.cache_index = index
    return model


def attention_layers(model: CausalLM) -> list[Attention]:
    return [module for module in model.modules() if isinstance(module, Attention)]
