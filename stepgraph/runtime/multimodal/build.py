"""Putting together what a model needs for prompts that bring more than token ids."""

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

_USUAL_IMAGE_CACHE = 2**29


def input_embedding_features(model: CausalLM, config: EngineConfig, plan: Plan) -> list[Feature]:
    """Before the model is compiled, since they add to it."""
    if not (config.enable_prompt_embeds or isinstance(model, VisionLanguageModel)):
        return []
    limits = plan.limits
    given = InputEmbeddings(model, limits.vocab_size, limits.max_num_batched_tokens)
    return [PromptEmbeddings(given, limits.block_size), InputEmbeddingWriter(given)]


def make_modality(
    model: CausalLM, checkpoint: Checkpoint, config: EngineConfig, plan: Plan, programs: Programs,
    buffers: StepBuffers, budget: MemoryBudget,
) -> Modality | None:  # fmt: skip
    modality: Audio | Images
    if isinstance(model, Whisper) and programs.encoder:
        check_feature_extractor(checkpoint, plan.model_config.num_mel_bins, model.encoder.samples)
        generation = read_generation_config(checkpoint, plan.model_config, config.generation_config)
        start = start_token(generation, plan.model_config)
        modality = Audio(model, programs.encoder.forward, buffers, start)
    elif isinstance(model, VisionLanguageModel):
        asked, options = config.image_cache_bytes, config.mm_processor_kwargs or {}
        size = min(_USUAL_IMAGE_CACHE, budget.left // 8) if asked is None else asked
        reader, processor = ImageReader(), _load_processor(model, config, options)
        modality = Images(model, reader, processor, options, plan.limits.block_size, size)
        budget.shares["image features"] = size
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
    except Exception as error:  # as many kinds as it has files
        raise ValueError(f"cannot load the image processor of {config.model!r}: {error}") from error
    for name in options.keys() - known.keys():
        raise ValueError(f"mm_processor_kwargs has no {name!r}; {checks.nearest(name, known)}")
    return processor
