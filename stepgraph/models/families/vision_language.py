"""Idefics3 (SmolVLM) and LLaVA: a Llama, Mistral or Qwen decoder, and a ViT over image tiles."""

import copy
import functools
import importlib
import re
from typing import Any, ClassVar

from stepgraph.config import checks
from stepgraph.config.hub import DEFAULT_ACCESS, HubAccess
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig, outer_fields
from stepgraph.models.families.llama import Llama
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.families.qwen import Qwen2, Qwen3
from stepgraph.models.families.vision.model import VisionLanguageModel
from stepgraph.models.families.vision.tiles import Idefics3Tower, LlavaTower, TileTower
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.pretrained import pretrained_arguments

_DECODERS = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}
_PILLOW_PROCESSOR = "transformers.models.idefics3.image_processing_pil_idefics3"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
_BLOCK_RENAMES = {
    "embeddings.": "",
    "encoder.layers.": "blocks.",
    "layer_norm": "norm",
    "self_attn.out_proj.": "attn.proj.",
    "self_attn.": "attn.",
    "mlp.fc": "mlp.linear_fc",
}


class TiledModel(VisionLanguageModel):
    """A mixin that `with_decoder` combines with a decoder's class."""

    vision: TileTower
    tower_class: ClassVar[type[Idefics3Tower | LlavaTower]]
    family: ClassVar[str]
    """The prefix of transformers' class names for this model."""
    decoder_name: ClassVar[str]
    """The decoder's attribute in transformers' model, and so its prefix in checkpoints."""
    projector_prefix: ClassVar[tuple[str, str]]
    """How the names of the projector's weights start in checkpoints, and here."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        hf_config = self._hf_config(config.whole)
        self.add_tower(self.tower_class(hf_config), hf_config.image_token_id)

    @classmethod
    def with_decoder(cls, config: ModelConfig) -> type[CausalLM]:
        """The class to build: this one, combined with the decoder that `text_config` names."""
        text_config = checks.mapping("text_config", config.get("text_config", {}))
        model_type = text_config.get("model_type", "llama")
        decoder = _DECODERS[checks.choice("model_type in text_config", model_type, _DECODERS)]
        return _combined_class(cls, decoder)  # type: ignore[arg-type]

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """The decoder's config, with the original under `whole`.

        transformers parses it, because published configs omit transformers' defaults.
        """
        hf_config = cls._hf_config(config.fields)
        text = hf_config.text_config.to_dict()
        tied = text.get("tie_word_embeddings") or getattr(hf_config, "tie_word_embeddings", False)
        fields = text | outer_fields(config) | {"tie_word_embeddings": tied, "whole": config.fields}
        return super().read_config(ModelConfig(fields))

    @classmethod
    def load_processor(
        cls,
        name: str,
        revision: str | None = None,
        access: HubAccess = DEFAULT_ACCESS,
        **options: Any,
    ) -> Any:
        from huggingface_hub import constants

        # Fetch the files first: transformers treats a failed download as a file that is absent.
        checkpoint = Checkpoint(name, revision, access)
        for file in _PROCESSOR_FILES:
            checkpoint.find(file, required_offline=not constants.HF_HUB_OFFLINE)
        source, hub_options = pretrained_arguments(checkpoint)
        return cls._read_processor(source, **hub_options, **options)

    @classmethod
    def _read_processor(cls, name: str, **options: Any) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(name, **options)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        name = checkpoint_name.removeprefix("model.")
        module, _, rest = name.partition(".")
        if module == self.decoder_name:
            return super().map_weight_name(rest)
        if module == "lm_head":
            return super().map_weight_name(name)
        if name.endswith("position_ids"):
            return None
        if name.startswith(self.projector_prefix[0]):
            return "vision." + name.replace(*self.projector_prefix)
        if module not in ("vision_model", "vision_tower"):
            return name
        # Only some versions of transformers nest the tower's layers under `vision_model`.
        rest = rest.removeprefix("vision_model.")
        for old, new in _BLOCK_RENAMES.items():
            rest = rest.replace(old, new)
        return f"vision.{rest}"

    @classmethod
    def _hf_config(cls, fields: dict[str, Any]) -> Any:
        import transformers

        hidden_from_hf = ("quantization_config", "auto_map", "attn_implementation")
        given = {
            name: value
            for name, value in fields.items()
            if name not in hidden_from_hf and not name.startswith("_")
        }
        try:
            return getattr(transformers, f"{cls.family}Config")(**copy.deepcopy(given))
        except Exception as error:  # its validation raises several types
            raise ValueError(f"config.json does not describe a {cls.family}: {error}") from error


class Idefics3(TiledModel):
    tower_class = Idefics3Tower
    projector_prefix = ("connector.modality_projection.proj.", "projector.")
    family = "Idefics3"
    decoder_name = "text_model"

    @classmethod
    def _read_processor(cls, name: str, **options: Any) -> Any:
        """Without torchvision, transformers 5.17 hides even the processor that runs on Pillow."""
        from transformers import AutoTokenizer, Idefics3Processor, utils

        if utils.is_torchvision_available():
            return super()._read_processor(name, **options)
        processor_class = importlib.import_module(_PILLOW_PROCESSOR).Idefics3ImageProcessorPil
        image_processor = processor_class.from_pretrained(name, **options)
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        settings, _ = Idefics3Processor.get_processor_dict(name, **options)
        return Idefics3Processor.from_args_and_dict([image_processor, tokenizer], settings)


class Llava(TiledModel):
    tower_class = LlavaTower
    projector_prefix = ("multi_modal_projector.linear_", "projector.linear_fc")
    family = "Llava"
    decoder_name = "language_model"

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        tower = cls._hf_config(config.fields).vision_config.model_type
        checks.choice("the vision tower", tower, ["clip_vision_model", "siglip_vision_model"])
        return super().read_config(config)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        """The tower ends at the last block whose output the projector reads."""
        name = super().map_weight_name(checkpoint_name)
        if name is None or name.startswith(("vision.post_layernorm.", "vision.head.")):
            return None
        block = re.match(r"vision\.blocks\.(\d+)\.", name)
        return None if block and int(block[1]) >= len(self.vision.blocks) else name


@functools.cache
def _combined_class(tower: type, decoder: type) -> type[CausalLM]:
    name = f"{tower.__name__}With{decoder.__name__}"
    return type(name, (tower, decoder), {"__module__": __name__})
