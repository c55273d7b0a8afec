"""Idefics3 (SmolVLM) and LLaVA: a native decoder with transformers' vision tower."""

import copy
import functools
import importlib
from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.config.hub import DEFAULT_ACCESS, HubAccess
from stepgraph.models.backbone import MODEL_PARALLEL_ARGUMENTS
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig, outer_fields
from stepgraph.models.families.llama import Llama
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.families.on_meta import parameters_on_meta
from stepgraph.models.families.qwen import Qwen2, Qwen3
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


class VisionLanguageModel(CausalLM):
    """A mixin that owns the vision tower and projector. `with_decoder` adds a decoder class."""

    modality = "image"
    unsupported_arguments = (*MODEL_PARALLEL_ARGUMENTS, "runner")
    family: ClassVar[str]
    """The prefix of transformers' class names for this model."""
    decoder_name: ClassVar[str]
    """The decoder's attribute in transformers' model, and so its prefix in checkpoints."""

    def __init__(self, config: ModelConfig) -> None:
        import transformers

        super().__init__(config)  # type: ignore[call-arg]
        hf_config = self._hf_config(config.whole)
        self.image_token_id: int = hf_config.image_token_id
        with parameters_on_meta():
            self.vision: Any = getattr(transformers, f"{self.family}Model")(hf_config)
        delattr(self.vision, self.decoder_name)
        for module in self.vision.modules():
            module.supports_lora = False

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

    @property
    def tokens_per_tile(self) -> int:
        """How many image tokens the vision tower produces for one tile."""
        raise NotImplementedError

    def encode_image(self, inputs: dict[str, Tensor]) -> Tensor:
        """From the processor's output for one image to [num_image_tokens, hidden_size]."""
        features = self.vision.get_image_features(**inputs, return_dict=True).pooler_output
        if not isinstance(features, Tensor):
            features = features[0]
        return features.flatten(0, -2)

    def map_weight_name(self, checkpoint_name: str) -> str | None:
        name = checkpoint_name.removeprefix("model.")
        module, _, rest = name.partition(".")
        if module == self.decoder_name:
            return super().map_weight_name(rest)
        if module == "lm_head":
            return super().map_weight_name(name)
        if module == "vision_tower":
            # Only some versions of transformers nest the tower's layers under `vision_model`.
            rest = rest.removeprefix("vision_model.")
            if hasattr(self.vision.vision_tower, "vision_model"):
                rest = f"vision_model.{rest}"
            name = f"{module}.{rest}"
        return None if name.endswith("position_ids") else f"vision.{name}"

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


class Idefics3(VisionLanguageModel):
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

    @property
    def tokens_per_tile(self) -> int:
        return self.vision.image_seq_len


class Llava(VisionLanguageModel):
    family = "Llava"
    decoder_name = "language_model"

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        tower = cls._hf_config(config.fields).vision_config.model_type
        checks.choice("the vision tower", tower, ["clip_vision_model", "siglip_vision_model"])
        return super().read_config(config)

    @property
    def tokens_per_tile(self) -> int:
        (position_embedding,) = (x for x in self.vision.modules() if isinstance(x, nn.Embedding))
        drops_cls_token = self.vision.config.vision_feature_select_strategy == "default"
        return len(position_embedding.weight) - drops_cls_token


@functools.cache
def _combined_class(tower: type, decoder: type) -> type[CausalLM]:
    name = f"{tower.__name__}With{decoder.__name__}"
    return type(name, (tower, decoder), {"__module__": __name__})
