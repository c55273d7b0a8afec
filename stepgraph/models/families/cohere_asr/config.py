"""Cohere ASR's config.json. The published one has NeMo's sections; transformers adds its own."""

from collections.abc import Mapping
from typing import Any

from stepgraph.config import checks
from stepgraph.models.config import ModelConfig, check_types, resolve_fields
from stepgraph.models.families.cohere_asr.spectrogram import SAMPLE_RATE
from stepgraph.models.families.cohere_asr.subsampling import SUBSAMPLING_FACTOR

_MAX_CLIP_SECONDS = 400
"""The encoder's 5,000 positions."""
_ENCODER_DEFAULTS = {
    "hidden_size": 1280,
    "num_hidden_layers": 48,
    "num_attention_heads": 8,
    "intermediate_size": 5120,
    "hidden_act": "silu",
    "attention_bias": True,
    "convolution_bias": True,
    "conv_kernel_size": 9,
    "subsampling_conv_channels": 256,
    "num_mel_bins": 128,
    "scale_input": False,
}
_ENCODER_SUPPORTED = {
    "model_type": ("parakeet_encoder",),
    "subsampling_factor": (SUBSAMPLING_FACTOR,),
    "subsampling_conv_kernel_size": (3,),
    "subsampling_conv_stride": (2,),
}

# From transformers' names to NeMo's.
_NEMO_ENCODER = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "conv_kernel_size": "conv_kernel_size",
    "subsampling_factor": "subsampling_factor",
    "subsampling_conv_channels": "subsampling_conv_channels",
    "num_mel_bins": "feat_in",
    "scale_input": "xscaling",
}
_NEMO_DECODER = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_attention_heads",
    "intermediate_size": "inner_size",
    "hidden_act": "hidden_act",
    "max_position_embeddings": "max_sequence_length",
}
_NEMO_ENCODER_SUPPORTED = {
    "self_attention_model": ("rel_pos",),
    "att_context_size": ([-1, -1],),
    "subsampling": ("dw_striding",),
    "causal_downsampling": (False,),
    "conv_norm_type": ("batch_norm",),
    "conv_context_size": (None,),
    "reduction": (None,),
}
_NEMO_DECODER_SUPPORTED = {"pre_ln": (True,)}


def decoder_fields(config: ModelConfig) -> dict[str, Any]:
    """The config's fields, and those that only NeMo's section states, by transformers' names."""
    section = _section(_section(config.fields, "transf_decoder"), "config_dict")
    nemo = resolve_fields(section, {}, {}, _NEMO_DECODER_SUPPORTED)
    return _translate(nemo, _NEMO_DECODER) | config.fields


def encoder_fields(config: ModelConfig) -> dict[str, Any]:
    """A whole `encoder_config`: what it states, else what NeMo's section does, else the default."""
    nemo = resolve_fields(_section(config.fields, "encoder"), {}, {}, _NEMO_ENCODER_SUPPORTED)
    stated = _translate(nemo, _NEMO_ENCODER) | _section(config.fields, "encoder_config")
    fields = resolve_fields(stated, _ENCODER_DEFAULTS, {}, _ENCODER_SUPPORTED)
    check_types(fields, _ENCODER_DEFAULTS)
    encoder = ModelConfig(fields)
    if "intermediate_size" not in stated and "ff_expansion_factor" in nemo:
        factor = checks.integer("ff_expansion_factor", nemo["ff_expansion_factor"], 1)
        fields["intermediate_size"] = factor * encoder.hidden_size
    if encoder.conv_kernel_size % 2 == 0:
        checks.refuse("conv_kernel_size", "odd", encoder.conv_kernel_size)
    if encoder.num_mel_bins % SUBSAMPLING_FACTOR:
        checks.refuse("num_mel_bins", f"a multiple of {SUBSAMPLING_FACTOR}", encoder.num_mel_bins)
    check_heads(encoder)
    return fields


def check_heads(config: ModelConfig) -> None:
    """Each head has its own keys and values, and together they are as wide as the model."""
    num_heads = checks.integer("num_attention_heads", config.num_attention_heads, 1)
    head_dim, remainder = divmod(config.hidden_size, num_heads)
    if remainder:
        checks.refuse("num_attention_heads", f"a divisor of {config.hidden_size}", num_heads)
    supported = {"num_key_value_heads": (num_heads,), "head_dim": (head_dim,)}
    resolve_fields(config.fields, {}, {}, supported)


def max_samples(config: ModelConfig) -> int:
    seconds = checks.number("max_audio_clip_s", config.max_audio_clip_s, 1, _MAX_CLIP_SECONDS)
    return round(seconds * SAMPLE_RATE)


def _section(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return checks.mapping(f"{name} in config.json", fields.get(name) or {})


def _translate(nemo: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: nemo[nemo_name] for name, nemo_name in names.items() if nemo_name in nemo}
