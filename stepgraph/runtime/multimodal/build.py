"""Building the features that multimodal prompts need."""

import os
from typing import Any

import torch

from stepgraph.config import EngineConfig, checks
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.families.vision_language import VisionLanguageModel
from stepgraph.models.families.whisper.init_tokens import start_token
from stepgraph.models.families.whisper.model import Whisper
from stepgraph.models.families.whisper.spectrogram import check_feature_extractor
from stepgraph.models.layers.input_embeddings import InputEmbeddings
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.generation_config import read_generation_config
from stepgraph.runtime.assembly.programs import Programs
from stepgraph.runtime.engine.feature import Feature
from stepgraph.runtime.multimodal.audio import Audio
from stepgraph.runtime.multimodal.image_reader import ImageReader
from stepgraph.runtime.multimodal.images import Images
from stepgraph.runtime.multimodal.input_embeddings import InputEmbeddingWriter
from stepgraph.runtime.multimodal.modality import Modality
from stepgraph.runtime.multimodal.prompt_embeddings import PromptEmbeddings
from stepgraph.runtime.plan import Plan
from stepgraph.runtime.runner.memory_budget import MemoryBudget
from stepgraph.runtime.runner.step_buffers import StepBuffers

_DEFAULT_IMAGE_CACHE_BYTES = 2**29


def input_embedding_features(model: CausalLM, config: EngineConfig, plan: Plan) -> list[Feature]:
    """Call it before the model is compiled, because it adds a hook to the embedding layer."""
    if not (config.enable_prompt_embeds or isinstance(model, VisionLanguageModel)):
        return []
    limits = plan.limits
    input_embeddings = InputEmbeddings(model, limits.vocab_size, limits.max_num_batched_tokens)
    return [
        PromptEmbeddings(input_embeddings, limits.block_size),
        InputEmbeddingWriter(input_embeddings),
    ]


def make_modality(
    model: CausalLM,
    checkpoint: Checkpoint,
    config: EngineConfig,
    plan: Plan,
    programs: Programs,
    buffers: StepBuffers,
    budget: MemoryBudget,
) -> Modality | None:
    modality: Audio | Images
    if isinstance(model, Whisper) and programs.encoder:
        check_feature_extractor(
            checkpoint, plan.model_config.num_mel_bins, model.encoder.num_samples
        )
        generation = read_generation_config(checkpoint, plan.model_config, config.generation_config)
        start = start_token(generation, plan.model_config)
        modality = Audio(model, programs.encoder.forward, buffers, start)
    elif isinstance(model, VisionLanguageModel):
        cache_bytes = config.image_cache_bytes
        if cache_bytes is None:
            cache_bytes = min(_DEFAULT_IMAGE_CACHE_BYTES, budget.left // 8)
        options = config.mm_processor_kwargs or {}
        modality = Images(
            model,
            reader=ImageReader(),
            processor=_load_processor(model, config, options),
            processor_options=options,
            block_size=plan.limits.block_size,
            cache_bytes=cache_bytes,
        )
        budget.shares["image features"] = cache_bytes
    else:
        return None
    if plan.device.type == "cuda":
        torch.cuda.empty_cache()
        budget.count("compiler")
        modality.dummy_run()
        budget.count("the encoder's activations")
    return modality


def _load_processor(
    model: VisionLanguageModel, config: EngineConfig, options: dict[str, Any]
) -> Any:
    try:
        processor = model.load_processor(
            os.path.expanduser(config.model),
            revision=config.revision,
            trust_remote_code=config.trust_remote_code,
        )
        known = processor.image_processor.to_dict()
    except Exception as error:  # each of its files fails with another type
        raise ValueError(f"cannot load the image processor of {config.model!r}: {error}") from error
    unknown = options.keys() - known.keys()
    if unknown:
        name = min(unknown)
        raise ValueError(f"mm_processor_kwargs has no {name!r}; {checks.nearest(name, known)}")
    return processor
