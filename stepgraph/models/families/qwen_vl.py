"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: a Qwen decoder with M-RoPE, and a vision tower.

Each has a class for the decoder alone, which runs text, and one that adds the tower.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.kernels.batch import Batch
from stepgraph.models.backbone import Backbone
from stepgraph.models.config import ModelConfig
from stepgraph.models.families.llama import DecoderLayer, Llama, head_dim_of
from stepgraph.models.families.qwen import Qwen2, Qwen3
from stepgraph.models.families.qwen3_5 import Qwen35, Qwen35MoE
from stepgraph.models.families.qwen_moe import Qwen3MoE
from stepgraph.models.families.text_only import TextOnly
from stepgraph.models.families.vision.model import VisionLanguageModel
from stepgraph.models.families.vision.qwen import (
    Qwen3Tower,
    Qwen25Tower,
    Qwen35Tower,
    QwenTower,
    deepstack_blocks,
)
from stepgraph.models.layers.input_embeddings import DeepStack
from stepgraph.models.layers.rotary import MRotary, Rotary, partial_rotary_dim

_TOWER_RENAMES = {
    "patch_embed.proj.": "patch_embed.",
    "merger.norm.": "norm.",
    "merger.ln_q.": "norm.",
    "merger.mlp.0.": "merger.linear_fc1.",
    "merger.mlp.2.": "merger.linear_fc2.",
}
_QWEN3_VL_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


class QwenVLDecoder(TextOnly):
    """A mixin for the decoder alone. For text, M-RoPE is plain RoPE."""

    skipped_modules = ("visual",)

    @classmethod
    def decoder_config(cls, config: ModelConfig) -> ModelConfig:
        """Qwen2.5-VL's published configs have no `text_config`, and call RoPE's type "mrope"."""
        fields = dict(super().decoder_config(config).fields)
        for name in ("rope_scaling", "rope_parameters"):
            rope = checks.mapping(name, fields.get(name) or {})
            if rope.get("rope_type", rope.get("type")) == "mrope":
                fields[name] = rope | {"rope_type": "default"}
        return ModelConfig(fields)

    @classmethod
    def head_fields(cls, outer: ModelConfig) -> dict[str, Any]:
        return {"tie_word_embeddings": outer.get("tie_word_embeddings", False)}


class Qwen25VLText(QwenVLDecoder, Qwen2):
    defaults: ClassVar = Qwen2.defaults | {
        "vocab_size": 152064,
        "hidden_size": 8192,
        "intermediate_size": 29568,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    @classmethod
    def head_fields(cls, outer: ModelConfig) -> dict[str, Any]:
        """Versions of transformers have saved it at either level."""
        name = "tie_word_embeddings"
        return {name: outer.get(name, False) or outer.text_config.get(name, False)}


class Qwen3VLText(QwenVLDecoder, Qwen3):
    defaults: ClassVar = Qwen3.defaults | _QWEN3_VL_DEFAULTS


class Qwen3VLMoEText(QwenVLDecoder, Qwen3MoE):
    defaults: ClassVar = (
        Qwen3MoE.defaults
        | _QWEN3_VL_DEFAULTS
        | {
            "intermediate_size": 5632,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
        }
    )

    def __init__(self, config: ModelConfig) -> None:
        # transformers always normalizes the routing weights.
        fields = config.fields | {"norm_topk_prob": True}
        super().__init__(ModelConfig(fields, config.max_model_len))
        size = config.moe_intermediate_size
        self._expert_shapes = {
            "gate_up_proj": (2 * size, config.hidden_size),
            "down_proj": (config.hidden_size, size),
        }

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Qwen publishes stacked experts as [experts, inputs, outputs], and FP8 scales alike."""
        stacked = checkpoint_name.rpartition(".experts.")[2].removesuffix("_scale_inv")
        if stacked in self._expert_shapes and tensor.ndim == 3:
            outputs, inputs = self._expert_shapes[stacked]
            if (tensor.shape[1] - tensor.shape[2]) * (outputs - inputs) < 0:
                tensor = tensor.transpose(1, 2)
        return super().map_weights(checkpoint_name, tensor)


class QwenVL(VisionLanguageModel, TextOnly):
    """A mixin that adds the tower to a decoder's class."""

    unsupported_arguments = ()  # with those that the tower cannot follow, the decoder runs alone
    tower_class: ClassVar[type[QwenTower]]
    vision: QwenTower
    default_image_token_id: ClassVar[int] = 151655

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        vision_config = ModelConfig(config.vision_config)
        if vision_config.out_hidden_size != config.hidden_size:
            expected = f"the decoder's hidden_size, {config.hidden_size}"
            checks.refuse("out_hidden_size", expected, vision_config.out_hidden_size)
        self.add_tower(self.tower_class(vision_config), config.image_token_id)  # type: ignore[call-arg]

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        outer = {
            "vision_config": cls.tower_class.read_config(config.vision_config).fields,
            "image_token_id": config.get("image_token_id", cls.default_image_token_id),
        }
        return ModelConfig(super().read_config(config).fields | outer)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        module, _, name = checkpoint_name.removeprefix("model.").partition(".")
        if module != "visual":
            return super().map_weight_name(checkpoint_name)
        for old, new in _TOWER_RENAMES.items():
            name = name.replace(old, new)
        return f"vision.{name}"

    def map_weights(self, checkpoint_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if checkpoint_name.removeprefix("model.").startswith("visual."):
            tensor = self.vision.convert_weight(checkpoint_name, tensor)
        return super().map_weights(checkpoint_name, tensor)


class Qwen25VL(QwenVL, Qwen25VLText):
    tower_class = Qwen25Tower

    def make_rotary(self, config: ModelConfig) -> Rotary:
        return MRotary(config, head_dim_of(config), None, [16, 24, 24], interleaved=False)


class DeepStackLayer(DecoderLayer):
    """One of the first layers, whose output gains features from inside the vision tower."""

    def __init__(self, config: ModelConfig, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(config, self_attn, mlp)
        self.deepstack = DeepStack()

    def forward(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotary, batch)
        # The MLP's term comes last, so that its addition fuses with the next layer's norm.
        return self.deepstack(x) + self.mlp(self.post_attention_layernorm(x), batch)


class DeepStackQwenVL(QwenVL, Llama):
    """A mixin for Qwen3-VL, dense or MoE."""

    tower_class = Qwen3Tower

    def make_rotary(self, config: ModelConfig) -> Rotary:
        return MRotary(config, head_dim_of(config), None, [24, 20, 20], interleaved=True)

    def decoder_layer(self, config: ModelConfig, layer: int) -> nn.Module:
        depth = len(deepstack_blocks(ModelConfig(config.vision_config)))
        if depth >= config.num_hidden_layers:  # the last layer may run on only some of the tokens
            raise ValueError("deepstack_visual_indexes must be shorter than num_hidden_layers")
        layer_class = DeepStackLayer if layer < depth else DecoderLayer
        return layer_class(config, self.self_attention(config, layer), self.mlp(config, layer))


class Qwen3VL(DeepStackQwenVL, Qwen3VLText):
    """With Qwen3's dense MLP."""


class Qwen3VLMoE(DeepStackQwenVL, Qwen3VLMoEText):
    """With Qwen3's experts."""


class Qwen35VL(QwenVL, Qwen35):
    tower_class = Qwen35Tower
    default_image_token_id = 248056
    is_mostly_for_text = True

    def make_rotary(self, config: ModelConfig) -> Rotary:
        head_dim = head_dim_of(config)
        rotary_dim = partial_rotary_dim(config, head_dim)
        return MRotary(config, head_dim, rotary_dim, [11, 11, 10], interleaved=True)


class Qwen35MoEVL(Qwen35VL, Qwen35MoE):
    """With Qwen3.5's experts."""


_WITH_TOWER: dict[type[Backbone], type[QwenVL]] = {
    Qwen25VLText: Qwen25VL,
    Qwen3VLText: Qwen3VL,
    Qwen3VLMoEText: Qwen3VLMoE,
    Qwen35: Qwen35VL,
    Qwen35MoE: Qwen35MoEVL,
}


def with_tower(decoder: type[Backbone], config: ModelConfig) -> type[Backbone]:
    """The class that adds a tower to `decoder`, if the config has one and does not leave it out."""
    is_whole = any(str(x).endswith("ForConditionalGeneration") for x in config.architectures)
    if is_whole and config.get("vision_config") and not config.get("language_model_only"):
        return _WITH_TOWER.get(decoder, decoder)
    return decoder
