"""Putting together what a model needs for prompts that bring more than token ids."""

import os
from typing import Any

import torch

from stepgraph import checks
from stepgraph.assembly.programs import Programs
from stepgraph.config import EngineConfig
from stepgraph.media.images import ImageReader
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.checkpoint import Checkpoint
from stepgraph.models.generation import read_generation_config
from stepgraph.models.given_embeddings import GivenEmbeddings
from stepgraph.models.spectrogram import check_feature_extractor
from stepgraph.models.vision import Seeing
from stepgraph.models.whisper import Whisper
from stepgraph.models.whisper_init_tokens import start_token
from stepgraph.plan import Plan
from stepgraph.runtime.features import Feature
from stepgraph.runtime.media.audio import Audio
from stepgraph.runtime.media.images import Images
from stepgraph.runtime.media.modality import Modality
from stepgraph.runtime.media.stand_ins import StandIns
from stepgraph.runtime.memory import MemoryBudget
from stepgraph.runtime.prompt_embeddings import PromptEmbeddings
from stepgraph.runtime.step_buffers import StepBuffers

_USUAL_IMAGE_CACHE = 2**29


def stand_in_features(model: CausalLM, config: EngineConfig, plan: Plan) -> list[Feature]:
    """Before the model is compiled, since they add to it."""
    if not (config.enable_prompt_embeds or isinstance(model, Seeing)):
        return []
    limits = plan.limits
    given = GivenEmbeddings(model, limits.vocab_size, limits.max_num_batched_tokens)
    return [PromptEmbeddings(given, limits.block_size), StandIns(given)]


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
    elif isinstance(model, Seeing):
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
        modality.rehearse()
        budget.count("the encoder's activations")
    return modality


def _load_processor(model: Seeing, config: EngineConfig, options: dict[str, Any]) -> Any:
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
