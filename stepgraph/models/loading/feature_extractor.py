"""Checking the settings of a speech checkpoint's feature extractor."""

from collections.abc import Mapping
from typing import Any

from stepgraph.config import checks
from stepgraph.models.loading.checkpoint import Checkpoint


def check_feature_extractor(checkpoint: Checkpoint, supported: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that states another value for one of the `supported` settings."""
    # transformers 5 nests them in the processor's file, and reads that first.
    filename = "processor_config.json"
    processor = checkpoint.read_json(filename, required_offline=False) or {}
    stated = processor.get("feature_extractor", processor.get("audio_processor"))
    if stated is None:
        filename = "preprocessor_config.json"
        stated = checkpoint.read_json(filename) or {}
    stated = checks.mapping(f"the feature extractor in {filename}", stated)
    for name, value in supported.items():
        if stated.get(name, value) != value:
            checks.refuse(f"{name} in {filename}", repr(value), stated[name])
