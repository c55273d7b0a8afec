"""The settings that affect a batch job's results, in the form that its result file records."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.cli.row_requests import JobOptions
from stepgraph.config import EngineConfig

# Arguments of LLM that change speed, memory or limits, and a result by rounding at most.
# Every other argument is recorded, so a new one stops a resume until it is listed here.
_RESULT_NEUTRAL_ARGUMENTS = frozenset(
    {
        "all2all_backend",
        "attention_backend",
        "block_size",
        "compilation_config",
        "data_parallel_size",
        "dbo_decode_token_threshold",
        "dbo_prefill_token_threshold",
        "devices",
        "disable_cascade_attn",
        "disable_log_stats",
        "distributed_executor_backend",
        "distributed_timeout_seconds",
        "download_dir",
        "enable_chunked_prefill",
        "enable_dbo",
        "enable_elastic_ep",
        "enable_eplb",
        "enable_expert_parallel",
        "enable_lora",
        "enable_prefix_caching",
        "enable_prompt_embeds",
        "enable_sleep_mode",
        "enforce_eager",
        "eplb_config",
        "gpu_memory_utilization",
        "hf_token",
        "image_cache_bytes",
        "kv_cache_memory_bytes",
        "kv_transfer_config",
        "limit_mm_per_prompt",
        "language_model_only",
        "max_logprobs",
        "max_lora_rank",
        "max_loras",
        "max_num_batched_tokens",
        "max_num_seqs",
        "num_gpu_blocks_override",
        "pipeline_parallel_size",
        "platform",
        "speculative_config",
        "tensor_parallel_size",
        "without_effect",
        "worker_extension_cls",
    }
)
# These choose files, and the files' checksums stand for them.
_FILE_ARGUMENTS = frozenset(
    {"model", "revision", "tokenizer", "tokenizer_revision", "trust_remote_code"}
)
_FILE_DESCRIPTIONS = {
    "weights": "the model's weights",
    "config": "the model's config.json",
    "generation_config": "the model's generation_config.json",
    "tokenizer": "the tokenizer or chat template",
    "processor": "the image processor",
}
_FORMAT = "--format"
_CHAT_LIMIT = "chat.max_tokens"
_QUANTIZE_ACTIVATIONS = "engine.quantize_activations"
_MAX_RECORDED_CHARACTERS = 24


@dataclass(frozen=True)
class JobSettings:
    """Owns the description of one job, which each of its results carries."""

    values: dict[str, str]
    """By name: a short value as JSON, or a checksum. An option at its default is left out."""
    version_1_checksum: int
    """The `job` that results in format version 1 would have."""
    chat: bool

    @property
    def checksum(self) -> int:
        return _crc(self.values)

    @property
    def input_format(self) -> str:
        return self.values[_FORMAT]

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """How the `values` of an earlier job differ, for an error message."""
        names = earlier.keys() | self.values.keys()
        changed = [name for name in sorted(names) if earlier.get(name) != self.values.get(name)]
        options = [name for name in changed if name not in (*_FILE_DESCRIPTIONS, _CHAT_LIMIT)]
        files = [name for name in changed if name in _FILE_DESCRIPTIONS]
        if options:  # such as dummy weights, which explain why a checksum is missing
            files = [name for name in files if name in earlier and name in self.values]
        phrases = [f"{_FILE_DESCRIPTIONS[name]} changed" for name in files]
        for name in options:
            absent = "false" if name == _QUANTIZE_ACTIVATIONS else "not set"
            before = earlier.get(name, absent)
            now = self.values.get(name, absent)
            phrases.append(f"{name} was {before} and is now {now}")
        return phrases


def job_settings(config: EngineConfig, options: JobOptions, input_format: str) -> JobSettings:
    """`config.quantize_activations` must say what the job runs with, not leave it to the scheme."""
    from stepgraph.cli.model_checksums import model_checksums  # `--help` should not import torch

    values = model_checksums(config)
    values[_FORMAT] = "csv" if input_format == "tsv" else input_format  # the separator may change
    columns = options.columns
    sampling = options.sampling
    if columns.chat:
        values["--chat"] = "set"
    if "max_tokens" not in sampling and not options.limits_chats:
        values[_CHAT_LIMIT] = "null"
    column_options = {
        "--column": columns.prompt_column,
        "--template": columns.template.text if columns.template else None,
        "--system": columns.system,
    }
    set_options = {name: _recorded_value(x) for name, x in column_options.items() if x is not None}
    values |= set_options
    if options.model_class:
        values["--model-class"] = _recorded_value(Path(options.model_class).name)
    for name, value in _engine_options(config).items():
        values[f"engine.{name}"] = _recorded_value(value)
    for name, value in sorted(sampling.items()):
        values[f"sampling.{name}"] = _recorded_value(value)
    version_1 = _crc([Path(config.model).name, config.seed, columns.chat, sampling, *set_options])
    return JobSettings(values, version_1, columns.chat)


def limits_chats(earlier: Mapping[str, Any]) -> bool:
    """Whether the job whose settings had these `values` ends a chat at 16 tokens by default."""
    return _CHAT_LIMIT not in earlier and "sampling.max_tokens" not in earlier


def quantized_activations(earlier: Mapping[str, Any]) -> bool:
    """Whether the job whose settings had these `values` ran as W8A8."""
    return _QUANTIZE_ACTIVATIONS in earlier


def _engine_options(config: EngineConfig) -> dict[str, Any]:
    """The engine arguments that can change a result, and are not at their defaults."""
    defaults = EngineConfig(model=config.model)
    options = {}
    for name, value in vars(config).items():
        is_default = value in (getattr(defaults, name), [], {})
        if not (is_default or name in _RESULT_NEUTRAL_ARGUMENTS or name in _FILE_ARGUMENTS):
            options[name] = value
    if not config.quantize_activations:
        options.pop("quantize_activations", None)  # as in the results of releases without W8A8
    if config.load_format != "dummy":
        options.pop("load_format", None)
    if config.generation_config != "vllm":
        options.pop("generation_config", None)  # a folder, whose file has a checksum
    return options


def _recorded_value(value: Any) -> str:
    """A short value as JSON, and a long one as its checksum."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a flag gives 0.0 where JSON gives 0
    text = json.dumps(value, sort_keys=True)
    return text.strip('"') if len(text) <= _MAX_RECORDED_CHARACTERS else f"#{_crc(value):08x}"


def _crc(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())
