"""The arguments of `LLM`, checked. docs/reference.md explains each."""

import dataclasses
import enum
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from stepgraph.config import checks

__all__ = [
    "CUDAGraphMode",
    "CompilationConfig",
    "CompilationMode",
    "KVTransferConfig",
    "ReasoningConfig",
    "SpeculativeConfig",
]

MAX_NUM_SEQS = 8192
MAX_BATCHED_TOKENS = 2**20
MAX_SPECULATIVE_TOKENS = 31
MAX_LOOKUP_TOKENS = 256
MAX_RANKS = 1024
MAX_LORAS = 1024
MAX_LORA_RANK = 1024

_Config = TypeVar("_Config")
_Mode = TypeVar("_Mode", bound=enum.Enum)

_DTYPES = {"half": "float16", "float": "float32"}
_QUANTIZATIONS = ("fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors")
_LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
_LOOKUPS = {"ngram": (5, 5), "suffix": (1, 24)}
"""The methods that match tokens, and how many they do by default: at least and at most."""
_LEARNED = ("draft_model", "eagle", "eagle3", "mtp")
_METHOD_ALIASES = {"[ngram]": "ngram", "ngram_gpu": "ngram", "deepseek_mtp": "mtp"}
HOST_CONNECTOR, FOLDER_CONNECTOR = "OffloadingConnector", "SharedStorageConnector"
_CONNECTOR_ALIASES = {"ExampleConnector": FOLDER_CONNECTOR}
_CONNECTOR_OPTIONS: dict[str, dict[str, Any]] = {
    HOST_CONNECTOR: {"cpu_bytes_to_use": 4 * 2**30},
    FOLDER_CONNECTOR: {"shared_storage_path": None, "max_bytes": 16 * 2**30},
}


class CompilationMode(enum.IntEnum):
    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    PIECEWISE = 3
    VLLM_COMPILE = 3


class CUDAGraphMode(enum.Enum):
    NONE = 0
    PIECEWISE = 1
    FULL = 2
    FULL_DECODE_ONLY = 3
    FULL_AND_PIECEWISE = 4


@dataclasses.dataclass(kw_only=True)
class CompilationConfig:
    """How the model is compiled and captured. What is left at None is chosen automatically."""

    mode: CompilationMode | None = None
    cudagraph_mode: CUDAGraphMode | None = None
    cudagraph_capture_sizes: list[int] | None = None
    max_cudagraph_capture_size: int | None = None
    compile_sizes: list[int] | None = None
    splitting_ops: list[str] | None = None
    cache_dir: str | None = None
    debug_dump_path: str | None = None
    pass_config: dict[str, bool] | None = None
    inductor_compile_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        _check_fields(
            self,
            mode=lambda name, value: _member(name, value, CompilationMode),
            cudagraph_mode=lambda name, value: _member(name, value, CUDAGraphMode),
            cudagraph_capture_sizes=_sizes,
            max_cudagraph_capture_size=_positive,
            compile_sizes=_sizes,
            splitting_ops=lambda name, ops: [
                checks.text(name, x) for x in checks.listed(name, ops)
            ],
            cache_dir=checks.path,
            debug_dump_path=checks.path,
            pass_config=checks.mapping,
            inductor_compile_config=checks.mapping,
        )


@dataclasses.dataclass(kw_only=True)
class ReasoningConfig:
    """The markers around a model's thinking, for `thinking_token_budget` and grammars."""

    reasoning_start_str: str = "<think>"
    reasoning_end_str: str = "</think>"

    def __post_init__(self) -> None:
        _check_fields(self, reasoning_start_str=checks.text, reasoning_end_str=checks.text)


@dataclasses.dataclass(kw_only=True)
class SpeculativeConfig:
    """How tokens are drafted. docs/speculation.md explains each field."""

    method: str | None = None
    model: Any = None
    num_speculative_tokens: int = 3
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    revision: str | None = None
    quantization: str | None = None
    draft_tensor_parallel_size: int | None = None
    back_off: bool = True

    def __post_init__(self) -> None:
        _check_fields(
            self,
            method=_method,
            model=_drafting_model,
            num_speculative_tokens=lambda name, x: checks.integer(
                name, x, 1, MAX_SPECULATIVE_TOKENS
            ),
            prompt_lookup_min=lambda name, value: checks.integer(name, value, 1, MAX_LOOKUP_TOKENS),
            prompt_lookup_max=lambda name, value: checks.integer(name, value, 1, MAX_LOOKUP_TOKENS),
            revision=checks.text,
            quantization=_one_of(*_QUANTIZATIONS),
            draft_tensor_parallel_size=_ranks,
            back_off=checks.flag,
        )
        if self.model in ("ngram", "[ngram]") and self.method in (None, "ngram"):
            self.method, self.model = "ngram", None
        if isinstance(self.model, type):
            self.method = checks.choice("method", self.method or "custom_class", ["custom_class"])
        if self.model is None and self.method not in (*_LOOKUPS, "mtp"):
            needed = f"a model for method {self.method!r}" if self.method else "a method or a model"
            raise ValueError(f"speculative_config needs {needed}")
        unused = (
            ["model"] if self.method in _LOOKUPS else ["prompt_lookup_min", "prompt_lookup_max"]
        )
        unused += [] if self.has_model and self.method != "mtp" else ["revision", "quantization"]
        for name in (name for name in unused if getattr(self, name) is not None):
            raise ValueError(f"speculative_config's {name} has no effect with this method")
        if self.method in _LOOKUPS and self.lookup_range[0] > self.lookup_range[1]:
            raise ValueError("prompt_lookup_min must be at most prompt_lookup_max")

    @property
    def has_model(self) -> bool:
        return self.method in (None, *_LEARNED)

    @property
    def lookup_range(self) -> tuple[int, int]:
        low, high = self.prompt_lookup_min, self.prompt_lookup_max
        if self.method == "ngram":  # one bound alone is both
            low, high = low or high, high or low
        usual_low, usual_high = _LOOKUPS[str(self.method)]
        return low or usual_low, high or max(usual_high, low or 1)


@dataclasses.dataclass(kw_only=True)
class KVTransferConfig:
    """Where KV blocks are kept beside the cache. docs/training.md explains each field."""

    kv_connector: str | None = None
    kv_role: str = "kv_both"
    kv_connector_extra_config: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        name = _CONNECTOR_ALIASES.get(str(self.kv_connector), self.kv_connector)
        self.kv_connector = checks.choice("kv_connector", name, _CONNECTOR_OPTIONS)
        shares = ["kv_producer", "kv_consumer"] * (name == FOLDER_CONNECTOR)
        checks.choice(f"kv_role of {name}", self.kv_role, ["kv_both", *shares])
        usual = _CONNECTOR_OPTIONS[str(name)]
        given = checks.mapping("kv_connector_extra_config", self.kv_connector_extra_config)
        for key in given.keys() - usual.keys():
            raise ValueError(f"{name} has no option {key!r}; {checks.nearest(key, usual)}")
        self.kv_connector_extra_config = {
            key: checks.path(key, x) if key.endswith("path") else int(checks.number(key, x, 1))
            for key, x in (usual | given).items()
        }


@dataclasses.dataclass(kw_only=True)
class EngineConfig:
    model: str
    tokenizer: str | None = None
    tokenizer_mode: str = "auto"
    revision: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    skip_tokenizer_init: bool = False
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    model_impl: str = "auto"
    load_format: str = "auto"
    hf_overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    generation_config: str = "auto"
    seed: int = 0

    runner: str = "auto"
    pooler_config: dict[str, Any] | None = None
    limit_mm_per_prompt: dict[str, int] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    image_cache_bytes: int | None = None

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True

    enforce_eager: bool = False
    compilation_config: CompilationConfig = dataclasses.field(default_factory=CompilationConfig)
    platform: str | None = None
    attention_backend: str | None = None

    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    logits_processors: Sequence[Any] = ()
    reasoning_config: ReasoningConfig | None = None
    speculative_config: SpeculativeConfig | None = None
    disable_log_stats: bool = True

    enable_lora: bool = False
    max_loras: int | None = None
    max_lora_rank: int | None = None
    enable_prompt_embeds: bool = False
    enable_sleep_mode: bool = False
    kv_transfer_config: KVTransferConfig | None = None
    batch_invariant: bool = False

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    distributed_executor_backend: str | None = None
    distributed_timeout_seconds: float = 300.0
    devices: list[int] | None = None

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size(self) -> int:
        return self.ranks_per_replica * self.data_parallel_size

    @property
    def starts_workers(self) -> bool:
        backend = self.distributed_executor_backend
        return backend == "mp" or (backend is None and (self.world_size > 1 or bool(self.devices)))

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "EngineConfig":
        return _construct(cls, arguments)

    def refuse(self, names: Iterable[str], subject: str) -> None:
        """Raise if one of these arguments asks for anything."""
        plain = EngineConfig(model=self.model)
        for name in names:
            if getattr(self, name) not in (getattr(plain, name), [], "generate"):
                raise ValueError(f"{name} cannot be used with {subject}; leave it out")

    def __post_init__(self) -> None:
        _check_fields(
            self,
            model=checks.path,
            tokenizer=checks.path,
            tokenizer_mode=_one_of("auto", "hf", "slow"),
            revision=checks.text,
            tokenizer_revision=checks.text,
            trust_remote_code=checks.flag,
            skip_tokenizer_init=checks.flag,
            dtype=_dtype,
            quantization=_one_of(*_QUANTIZATIONS),
            kv_cache_dtype=_one_of("auto", "fp8", "fp8_e4m3"),
            model_impl=_one_of("auto", "stepgraph", "vllm", "transformers"),
            load_format=_one_of("auto", "safetensors", "pt", "dummy"),
            hf_overrides=checks.mapping,
            generation_config=checks.path,
            seed=lambda name, value: checks.integer(name, value, 0, 2**63 - 1),
            runner=_one_of("auto", "generate", "pooling"),
            pooler_config=checks.mapping,
            limit_mm_per_prompt=lambda name, value: {
                kind: checks.integer(name, x, 0) for kind, x in checks.mapping(name, value).items()
            },
            mm_processor_kwargs=checks.mapping,
            image_cache_bytes=lambda name, value: checks.integer(name, value, 0, 2**50),
            max_model_len=lambda name, value: checks.integer(name, value, 2),
            max_num_seqs=lambda name, value: checks.integer(name, value, 1, MAX_NUM_SEQS),
            max_num_batched_tokens=_positive,
            block_size=lambda name, value: checks.integer(name, value, 1, 4096),
            gpu_memory_utilization=lambda name, x: checks.number(name, x, 0, 1, above=True),
            kv_cache_memory_bytes=lambda name, value: checks.integer(name, value, 1, 2**50),
            num_gpu_blocks_override=lambda name, value: checks.integer(name, value, 1),
            enable_prefix_caching=checks.flag,
            enable_chunked_prefill=checks.flag,
            enforce_eager=checks.flag,
            compilation_config=_compilation,
            platform=checks.text,
            attention_backend=_one_of("paged", "flex"),
            max_logprobs=lambda name, value: checks.integer(name, value, -1),
            logprobs_mode=_one_of(*_LOGPROBS_MODES),
            logits_processors=checks.listed,
            reasoning_config=lambda name, value: _nested(name, value, ReasoningConfig),
            speculative_config=lambda name, value: _nested(name, value, SpeculativeConfig),
            disable_log_stats=checks.flag,
            enable_lora=checks.flag,
            max_loras=lambda name, value: checks.integer(name, value, 1, MAX_LORAS),
            max_lora_rank=lambda name, value: checks.integer(name, value, 1, MAX_LORA_RANK),
            enable_prompt_embeds=checks.flag,
            enable_sleep_mode=checks.flag,
            kv_transfer_config=lambda name, value: _nested(name, value, KVTransferConfig),
            batch_invariant=checks.flag,
            tensor_parallel_size=_ranks,
            pipeline_parallel_size=_ranks,
            data_parallel_size=_ranks,
            enable_expert_parallel=checks.flag,
            distributed_executor_backend=_one_of("uni", "mp", "external_launcher"),
            distributed_timeout_seconds=lambda name, value: checks.number(name, value, 2, 10**6),
            devices=lambda name, value: [
                checks.integer(name, x, 0) for x in checks.listed(name, value, MAX_RANKS)
            ],
        )
        self._check_parallelism()
        if (self.max_loras or self.max_lora_rank) and not self.enable_lora:
            raise ValueError("max_loras and max_lora_rank need enable_lora=True")
        if self.kv_transfer_config and not self.enable_prefix_caching:
            raise ValueError("a KV connector finds blocks by prefix; leave prefix caching on")

    def _check_parallelism(self) -> None:
        _ranks("the product of the parallel sizes", self.world_size)
        drafts, shards = self.speculative_config, self.tensor_parallel_size
        stages, spreads = self.pipeline_parallel_size > 1, self.enable_expert_parallel
        lockstep = spreads and self.data_parallel_size > 1
        is_cut = shards > 1 or stages or lockstep
        alone = self.distributed_executor_backend == "uni"
        clashes = {
            f"devices must name a GPU for each of the {self.world_size} ranks": (
                self.devices is not None and len(self.devices) != self.world_size
            ),
            'distributed_executor_backend="uni" runs one rank, on the current device': (
                alone and (self.world_size > 1 or self.devices)
            ),
            "enable_expert_parallel needs a tensor_parallel_size or data_parallel_size above 1": (
                spreads and shards == 1 and not lockstep
            ),
            "speculation cannot go with a pipeline, or with experts that replicas share": (
                drafts and (stages or lockstep)
            ),
            "draft_tensor_parallel_size must be 1 or tensor_parallel_size": (
                drafts and drafts.draft_tensor_parallel_size not in (None, 1, shards)
            ),
            "a KV connector needs the whole model in each rank": self.kv_transfer_config and is_cut,
            "batch_invariant cannot go with tensor_parallel_size, whose sums go by the batch": (
                self.batch_invariant and shards > 1
            ),
        }
        for clash in filter(clashes.get, clashes):
            raise ValueError(clash)


def _ranks(name: str, value: Any) -> int:
    return checks.integer(name, value, 1, MAX_RANKS)


def _check_fields(config: object, **field_checks: Callable[[str, Any], Any]) -> None:
    for name, check in field_checks.items():
        if (value := getattr(config, name)) is not None:
            setattr(config, name, check(name, value))


def _construct(kind: type[_Config], arguments: Mapping[str, Any]) -> _Config:
    known = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name in arguments.keys() - set(known):
        raise TypeError(f"unknown argument {name!r}; {checks.nearest(name, known)}")
    return kind(**{name: value for name, value in arguments.items() if value is not None})


def _nested(name: str, value: Any, kind: type[_Config]) -> _Config:
    return _construct(kind, vars(value) if isinstance(value, kind) else checks.mapping(name, value))


def _compilation(name: str, value: Any) -> CompilationConfig:
    return _nested(name, {"mode": value} if isinstance(value, int) else value, CompilationConfig)


def _member(name: str, value: Any, kind: type[_Mode]) -> _Mode:
    try:
        return kind[value.upper()] if isinstance(value, str) else kind(value)
    except (KeyError, ValueError):
        checks.refuse(name, f"one of {', '.join(f'{m.name} ({m.value})' for m in kind)}", value)


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    return lambda name, value: checks.choice(name, value, choices)


def _method(name: str, value: Any) -> str:
    value = _METHOD_ALIASES.get(checks.text(name, value), value)
    return checks.choice(name, value, (*_LOOKUPS, *_LEARNED, "custom_class"))


def _drafting_model(name: str, value: Any) -> type | str:
    if not isinstance(value, type | str | os.PathLike):
        checks.refuse(name, "a name, a path or a Proposer class", value)
    return value if isinstance(value, type) else checks.path(name, value)


def _positive(name: str, value: Any) -> int:
    return checks.integer(name, value, 1, MAX_BATCHED_TOKENS)


def _sizes(name: str, value: Any) -> list[int]:
    return sorted({_positive(f"a size in {name}", size) for size in checks.listed(name, value)})


def _dtype(name: str, value: Any) -> str:
    spelled = str(value).removeprefix("torch.")
    spelled = _DTYPES.get(spelled, spelled)
    return checks.choice(name, spelled, ("auto", "bfloat16", "float16", "float32"))
