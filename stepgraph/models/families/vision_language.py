"""Idefics3 (SmolVLM) and LLaVA: one of our decoders, with transformers' vision tower beside it."""

import copy
import functools
import importlib
from typing import Any, ClassVar

from torch import Tensor, nn

from stepgraph.config import checks
from stepgraph.models.causal_lm import CUTTING, CausalLM
from stepgraph.models.config import OUTER_FIELDS, ModelConfig
from stepgraph.models.families.llama import Llama
from stepgraph.models.families.mistral import Mistral
from stepgraph.models.families.on_meta import parameters_on_meta
from stepgraph.models.families.qwen import Qwen2, Qwen3
from stepgraph.models.loading.checkpoint import Checkpoint

_DECODERS = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}
_PILLOW_PROCESSOR = "transformers.models.idefics3.image_processing_pil_idefics3"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "chat_template.json",
    "chat_template.jinja",
)


class VisionLanguageModel(CausalLM):
    """`with_decoder` gives the class to build."""

    modality = "image"
    lacks = (*CUTTING, "runner")
    family: ClassVar[str]
    """transformers' classes for it start so."""
    decoder_name: ClassVar[str]

    def __init__(self, config: ModelConfig) -> None:
        import transformers

        super().__init__(config)  # type: ignore[call-arg]
        theirs = self._their_config(config.whole)
        self.image_token: int = theirs.image_token_id
        with parameters_on_meta():
            self.vision: Any = getattr(transformers, f"{self.family}Model")(theirs)
        delattr(self.vision, self.decoder_name)
        for module in self.vision.modules():
            module.adaptable = False

    @classmethod
    def with_decoder(cls, config: ModelConfig) -> type[CausalLM]:
        text = checks.mapping("text_config", config.get("text_config", {}))
        kind = text.get("model_type", "llama")
        decoder = _DECODERS[checks.choice("model_type in text_config", kind, _DECODERS)]
        return _joined(cls, decoder)  # type: ignore[arg-type]

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        """Published configs leave out whatever is a default in transformers."""
        theirs = cls._their_config(config.fields)
        text = theirs.text_config.to_dict()
        tied = text.get("tie_word_embeddings") or getattr(theirs, "tie_word_embeddings", False)
        kept = {name: x for name in OUTER_FIELDS if (x := config.get(name)) is not None}
        fields = text | kept | {"tie_word_embeddings": tied, "whole": config.fields}
        return super().read_config(ModelConfig(fields))

    @classmethod
    def load_processor(cls, name: str, **options: Any) -> Any:
        from huggingface_hub import constants

        # transformers takes a file that it cannot fetch for one that does not exist.
        checkpoint = Checkpoint(name, options.get("revision"))
        for file in _PROCESSOR_FILES:
            checkpoint.find(file, required_offline=not constants.HF_HUB_OFFLINE)
        return cls._read_processor(name, **options)

    @classmethod
    def _read_processor(cls, name: str, **options: Any) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(name, **options)

    @property
    def rows_a_tile(self) -> int:
        raise NotImplementedError

    def see(self, inputs: dict[str, Tensor]) -> Tensor:
        """From what the processor makes of one image, to [rows, size]."""
        features = self.vision.get_image_features(**inputs, return_dict=True).pooler_output
        return (features if isinstance(features, Tensor) else features[0]).flatten(0, -2)

    def own_name(self, stored: str) -> str | None:
        part, _, rest = (name := stored.removeprefix("model.")).partition(".")
        if part in (self.decoder_name, "lm_head"):
            return super().own_name(rest if part == self.decoder_name else name)
        if part == "vision_tower":  # some versions of transformers have a level more
            level = "vision_model." * hasattr(self.vision.vision_tower, "vision_model")
            name = f"{part}.{level}{rest.removeprefix('vision_model.')}"
        return None if name.endswith("position_ids") else f"vision.{name}"

    @classmethod
    def _their_config(cls, fields: dict[str, Any]) -> Any:
        import transformers

        ours = ("quantization_config", "auto_map", "attn_implementation")
        given = {k: x for k, x in fields.items() if k not in ours and not k.startswith("_")}
        try:
            return getattr(transformers, f"{cls.family}Config")(**copy.deepcopy(given))
        except Exception as error:  # its checks raise several kinds
            raise ValueError(f"config.json does not describe a {cls.family}: {error}") from error


class Idefics3(VisionLanguageModel):
    family, decoder_name = "Idefics3", "text_model"

    @classmethod
    def _read_processor(cls, name: str, **options: Any) -> Any:
        """Without torchvision, transformers 5.17 hides even the processor that runs on Pillow."""
        from transformers import AutoTokenizer, Idefics3Processor, utils

        if utils.is_torchvision_available():
            return super()._read_processor(name, **options)
        on_pillow = importlib.import_module(_PILLOW_PROCESSOR)
        kinds = on_pillow.Idefics3ImageProcessorPil, AutoTokenizer
        parts = [kind.from_pretrained(name, **options) for kind in kinds]
        settings, _ = Idefics3Processor.get_processor_dict(name, **options)
        return Idefics3Processor.from_args_and_dict(parts, settings)

    @property
    def rows_a_tile(self) -> int:
        return self.vision.image_seq_len


class Llava(VisionLanguageModel):
    family, decoder_name = "Llava", "language_model"

    @classmethod
    def read_config(cls, config: ModelConfig) -> ModelConfig:
        tower = cls._their_config(config.fields).vision_config.model_type
        checks.choice("the vision tower", tower, ["clip_vision_model", "siglip_vision_model"])
        return super().read_config(config)

    @property
    def rows_a_tile(self) -> int:
        (positions,) = (x for x in self.vision.modules() if isinstance(x, nn.Embedding))
        drops_first = self.vision.config.vision_feature_select_strategy == "default"
        return len(positions.weight) - drops_first


@functools.cache
def _joined(tower: type, decoder: type) -> type[CausalLM]:
    name = f"{tower.__name__}With{decoder.__name__}"
    return type(name, (tower, decoder), {"__module__": __name__})
