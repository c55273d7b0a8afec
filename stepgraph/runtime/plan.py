"""Every automatic choice, made in one place and with its reason.

A choice that the user forced and that cannot work is an error.
"""

import importlib.util
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from stepgraph import torch_private
from stepgraph.compile import toolchain
from stepgraph.compile.cache import CompileCache
from stepgraph.compile.passes import PASSES
from stepgraph.compile.program import find_op
from stepgraph.compile.settings import CompileSettings
from stepgraph.config import CompilationMode, CUDAGraphMode, EngineConfig, checks
from stepgraph.graphs.keys import GraphPolicy, default_capture_sizes, sample_sizes
from stepgraph.kernels.attention.ops import ATTENTION, ATTENTIONS
from stepgraph.kernels.platforms import INVARIANT, Platform, find_platform
from stepgraph.models import registry
from stepgraph.models.causal_lm import CausalLM
from stepgraph.models.config import ModelConfig
from stepgraph.models.loading.pooling_config import PoolingConfig
from stepgraph.models.quantization.schemes import Scheme, find_scheme
from stepgraph.runtime.limits import Limits

logger = logging.getLogger("stepgraph")

_Value = TypeVar("_Value")
_LARGEST_CAPTURE = 2048
_LARGEST_FULL_STEP = 8192
_ASKED = "asked for"


@dataclass(frozen=True)
class Plan:
    model_class: type[CausalLM]
    model_config: ModelConfig
    platform_name: str
    platform: Platform
    device: torch.device
    dtype: torch.dtype
    quantization: Scheme | None
    cache_dtype: torch.dtype
    attention_backend: str
    limits: Limits
    compile: CompileSettings
    graphs: GraphPolicy
    graph_breaks: tuple[str, ...]
    """What piecewise graphs leave out."""
    choices: dict[str, tuple[str, str]]
    """For people: each choice's value and reason."""


def make_plan(
    config: EngineConfig,
    model: ModelConfig,
    model_class: type[CausalLM] | None = None,
    pooling: PoolingConfig | None = None,
) -> Plan:
    """With a `pooling`, the engine embeds."""
    return _Planner(config, model, pooling).plan(model_class)


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


class _Planner:
    def __init__(
        self, config: EngineConfig, model: ModelConfig, pooling: PoolingConfig | None
    ) -> None:
        self.pooling = pooling
        self.config, self.model, self.asked = config, model, config.compilation_config
        self.choices: dict[str, tuple[str, str]] = {}

    def plan(self, model_class: type[CausalLM] | None) -> Plan:
        model_class = model_class or self._model_class()
        self.model = model_class.read_config(self.model)
        if pooling := self.pooling:
            normalized = ", normalized" * pooling.normalize
            self._choose("pooling", None, " and ".join(pooling.modes) + normalized, pooling.reason)
        name = self._platform_name()
        platform = find_platform(name)
        device = self._device(name, platform)
        dtype, limits = self._dtype(device, model_class), self._limits(device, model_class)
        self.model.max_model_len = limits.max_model_len
        scheme, cache_dtype = self._quantization(name, device, dtype)
        attention = self._choose("attention_backend", self.config.attention_backend, "paged", "")
        breaks = self._splitting_ops()
        compiling = self._compilation(name, device, attention, limits, breaks)
        graphs = self._graphs(platform.capturable and device.type == "cuda", attention, limits)
        if attention == "flex" and graphs.sizes and ATTENTION not in breaks:
            raise ValueError("FlexAttention cannot be captured, so splitting_ops must hold it")
        if attention == "flex" and self.model.get("kv_lora_rank"):
            raise ValueError('attention_backend="flex" cannot read a cache of latents')
        if self.config.batch_invariant:
            name = self._invariant(name, attention, compiling)
            platform = find_platform(name)
        return Plan(
            model_class,
            self.model,
            name,
            platform,
            device,
            dtype,
            scheme,
            cache_dtype,
            attention,
            limits,
            compiling,
            graphs,
            breaks,
            self.choices,
        )

    def _choose(self, name: str, asked: _Value | None, automatic: _Value, reason: str) -> _Value:
        value = automatic if asked is None else asked
        shown = getattr(value, "name", None) or str(value).removeprefix("torch.")
        self.choices[name] = (shown, (reason or "the default") if asked is None else _ASKED)
        return value

    def _invariant(self, platform: str, attention: str, compiling: CompileSettings) -> str:
        obstacles = {
            'attention_backend="paged"': attention != "paged",
            "compilation mode 2 or 3, with fuse_projections": "fuse_projections"
            not in compiling.passes,
            "one program for all sizes, so no compile_sizes": compiling.compile_sizes,
        }
        for need in filter(obstacles.get, obstacles):
            raise ValueError(f"batch_invariant needs {need}")
        self._choose("batch_invariant", True, False, "")
        return platform + INVARIANT

    def _model_class(self) -> type[CausalLM]:
        asked, own = self.config.model_impl, registry.own_model_class(self.model)
        found = registry.find_model_class(self.model, asked)
        value = "stepgraph" if found is own else "transformers"
        reason = f"stepgraph has {'a' if own else 'no'} class for this architecture"
        if own and found is not own:
            reason = "only transformers' code has this type of RoPE"
        self._choose("model_impl", None if asked == "auto" else value, value, reason)
        return found

    def _quantization(
        self, platform: str, device: torch.device, dtype: torch.dtype
    ) -> tuple[Scheme | None, torch.dtype]:
        """Of the weights, and of the KV cache."""
        scheme = find_scheme(self.model, self.config.quantization)
        self._choose(
            "quantization", scheme if self.config.quantization else None, scheme, "the checkpoint's"
        )
        narrow = None if self.config.kv_cache_dtype == "auto" else torch.float8_e4m3fn
        uses_float8 = narrow or (scheme and scheme.bits == 8)
        if uses_float8 and platform == "triton" and device.type == "cuda":
            capability = torch.cuda.get_device_capability(device)
            if capability < (8, 9):
                raise ValueError(
                    f"float8 needs compute capability 8.9, and the card has {capability}"
                )
        return scheme, self._choose("kv_cache_dtype", narrow, dtype, "the model's")

    def _platform_name(self) -> str:
        asked, has_triton = self.config.platform, _has_triton()
        if asked == "triton" and not has_triton:
            raise ValueError('platform="triton" needs the triton package')
        if not torch.cuda.is_available():
            return self._choose("platform", asked, "torch", "there is no CUDA device")
        if has_triton and torch.cuda.get_device_capability() >= (8, 0):
            return self._choose("platform", asked, "triton", "there is a CUDA device")
        reason = "the kernels need Triton and compute capability 8.0"
        if asked is None:
            logger.warning("running on slow PyTorch operations: %s", reason)
        return self._choose("platform", asked, "torch", reason)

    def _device(self, name: str, platform: Platform) -> torch.device:
        interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
        has_card = torch.cuda.is_available() and not interpreted
        if name == "triton" and not (has_card or interpreted):
            raise ValueError('platform="triton" needs a CUDA device, and torch finds none')
        if name == "triton" and has_card and (missing := self._missing_for_triton()):
            raise ValueError(f"Triton cannot build its kernels' launchers: {missing}")
        device = torch.empty(0, device=platform.device or ("cuda" if has_card else "cpu")).device
        card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        self.choices["device"] = (f"{device}{card}", "the platform's")
        return device

    def _missing_for_triton(self) -> str | None:
        missing = toolchain.missing_for_triton()
        if missing and any(CompileCache(self.asked.cache_dir).kernels.glob("*/*cuda_utils*")):
            return None  # the cache was filled on a machine that had the tools
        return missing

    def _dtype(self, device: torch.device, model_class: type[CausalLM]) -> torch.dtype:
        asked = None if self.config.dtype == "auto" else getattr(torch, self.config.dtype)
        if asked is torch.float16 and model_class.overflows_float16:
            raise ValueError(f"{model_class.__name__} overflows in float16; use bfloat16")
        if device.type == "cpu":
            return self._choose("dtype", asked, torch.float32, "most CPUs are slow in 16 bits")
        if model_class.overflows_float16:
            return self._choose("dtype", asked, torch.bfloat16, "the model overflows in float16")
        saved = self.model.get("dtype") or self.model.get("torch_dtype")
        if saved in ("float16", "bfloat16"):
            return self._choose("dtype", asked, getattr(torch, saved), "the checkpoint's")
        if model_class.is_encoder or model_class.modality == "audio":
            return self._choose("dtype", asked, torch.float16, "the finer type of 16 bits")
        return self._choose("dtype", asked, torch.bfloat16, "half the bytes of float32")

    def _limits(self, device: torch.device, model_class: type[CausalLM]) -> Limits:
        config, longest = self.config, self.model.context_limit
        usual = longest
        reason = "the model's"
        if self.pooling and self.pooling.longest and self.pooling.longest < usual:
            usual, reason = self.pooling.longest, "the checkpoint's max_seq_length"
        override = config.hf_overrides.get("max_model_len")  # as in vLLM's example of YaRN
        if override is not None:
            usual = checks.integer("max_model_len in hf_overrides", override, 2)
            reason = "hf_overrides has it"
        length = self._choose("max_model_len", config.max_model_len, usual, reason)
        if length > longest and self.model.rope["rope_type"] == "dynamic":
            raise ValueError(
                f"max_model_len={length} is more than the model's {longest} positions. Past them "
                "dynamic RoPE changes with each sequence's length, which is not supported; lower "
                "it, or set yarn or linear scaling in hf_overrides"
            )
        if length > longest:
            raise ValueError(
                f"max_model_len={length} is more than the model's {longest} positions; lower it, "
                "or extend the model's RoPE scaling in hf_overrides"
            )
        rows, tokens, reason = 64, 1024, "suits a CPU"
        if device.type == "cuda":
            large = torch.cuda.get_device_properties(device).total_memory > 64 * 2**30
            rows, reason = 1024 if large else 256, "suits the card's memory"
            tokens = 8192 if model_class.is_encoder else 4096  # no decoding waits for an encoder
        whole_prompts = model_class.is_encoder or not config.enable_chunked_prefill
        tokens = max(tokens, config.max_num_seqs or 1, length if whole_prompts else 1)
        tokens = self._choose(
            "max_num_batched_tokens", config.max_num_batched_tokens, tokens, reason
        )
        rows = self._choose("max_num_seqs", config.max_num_seqs, min(rows, tokens), reason)
        if rows > tokens:
            raise ValueError(f"max_num_seqs={rows} is more than max_num_batched_tokens={tokens}")
        if whole_prompts and tokens < length:
            raise ValueError(
                f"without chunked prefill, max_num_batched_tokens={tokens} must be at least "
                f"max_model_len={length}"
            )
        vocab_size = checks.integer("vocab_size", self.model.vocab_size, 1, 2**24)
        drafts = (
            config.speculative_config.num_speculative_tokens if config.speculative_config else 0
        )
        if drafts >= tokens:
            raise ValueError(f"max_num_batched_tokens={tokens} has no room for {drafts} drafts")
        sizes = length, rows, tokens, config.block_size, vocab_size
        return Limits(
            *sizes, chunked_prefill=not whole_prompts, verify_query_len=1 + drafts,
            generates=self.pooling is None, keeps_keys=not model_class.is_encoder,
        )  # fmt: skip

    def _splitting_ops(self) -> tuple[str, ...]:
        names = self.asked.splitting_ops
        if names is None:
            return ATTENTIONS
        for name in names:
            try:
                find_op(name)
            except (AttributeError, RuntimeError):
                checks.refuse("an entry of splitting_ops", "a registered 'namespace::name'", name)
        return tuple(sorted(set(names)))

    def _compilation(
        self,
        platform: str,
        device: torch.device,
        attention: str,
        limits: Limits,
        splitting_ops: tuple[str, ...],
    ) -> CompileSettings:
        asked, mode = self.asked, self._mode(device)
        traces = mode >= CompilationMode.DYNAMO_TRACE_ONCE
        needs = {
            "compile_sizes": mode is CompilationMode.PIECEWISE,
            "debug_dump_path": traces,
            "inductor_compile_config": mode is not CompilationMode.NONE,
        }
        for name, usable in needs.items():
            if getattr(asked, name) and not usable:
                raise ValueError(f"{name} has no effect in compilation mode {mode.name}")
        for size in asked.compile_sizes or ():
            checks.integer("a size in compile_sizes", size, 1, limits.max_num_batched_tokens)
        options = asked.inductor_compile_config or {}
        known = torch_private.inductor_option_names() if options else []
        for name in options.keys() - set(known):
            raise ValueError(f"unknown Inductor option {name!r}; {checks.nearest(name, known)}")
        return CompileSettings(
            mode=mode,
            splitting_ops=splitting_ops if mode is CompilationMode.PIECEWISE else (),
            passes=self._passes(traces, platform, attention),
            compile_sizes=tuple(asked.compile_sizes or ()),
            inductor_options=options,
            max_tokens=limits.max_num_batched_tokens,
            dump_path=Path(asked.debug_dump_path).expanduser() if asked.debug_dump_path else None,
        )

    def _mode(self, device: torch.device) -> CompilationMode:
        obstacle = None
        if self.config.enforce_eager:
            obstacle = "enforce_eager is set"
        elif device.type == "cpu":
            obstacle = toolchain.missing_for_cpu()
        elif device.type == "cuda" and not _has_triton():
            obstacle = "Inductor needs Triton on a GPU"
        elif device.type == "cuda":
            obstacle = self._missing_for_triton()
        elif device.type not in ("cpu", "cuda") and self.asked.mode is None:
            obstacle = f"Inductor is untested on {device.type}"
        if obstacle and self.asked.mode:
            raise ValueError(f"compilation mode {self.asked.mode.name} cannot work: {obstacle}")
        if obstacle and self.asked.mode is None and not self.config.enforce_eager:
            logger.warning("running uncompiled: %s", obstacle)
        automatic = CompilationMode.NONE if obstacle else CompilationMode.PIECEWISE
        return self._choose("mode", self.asked.mode, automatic, obstacle or "")

    def _passes(self, traces: bool, platform: str, attention: str) -> tuple[str, ...]:
        asked = self.asked.pass_config or {}
        for name, wanted in asked.items():
            if name not in PASSES:
                raise ValueError(f"pass_config has no {name!r}; {checks.nearest(name, PASSES)}")
            if checks.flag(f"pass_config[{name!r}]", wanted) and not traces:
                raise ValueError(f"the pass {name} needs compilation mode 2 or 3")
        pays, reason = False, "the model is not traced"
        if traces:
            pays = (platform == "triton" and attention == "paged") or self.config.batch_invariant
            reason = (
                "only Triton with paged attention has fused kernels, and batch_invariant needs them"
            )
        return tuple(x for x in PASSES if self._choose(f"pass {x}", asked.get(x), pays, reason))

    def _graphs(self, capturable: bool, attention: str, limits: Limits) -> GraphPolicy:
        asked, obstacle = self.asked, None
        if self.config.enforce_eager:
            obstacle = "enforce_eager is set"
        elif not capturable:
            obstacle = "CUDA graphs need a CUDA device and Triton's kernels"
        if obstacle and asked.cudagraph_mode not in (None, CUDAGraphMode.NONE):
            raise ValueError(f"cudagraph_mode {asked.cudagraph_mode} cannot work: {obstacle}")

        automatic, reason = CUDAGraphMode.FULL, "every kernel reads its lengths on the device"
        if obstacle:
            automatic, reason = CUDAGraphMode.NONE, obstacle
        elif attention == "flex":
            automatic, reason = CUDAGraphMode.PIECEWISE, "FlexAttention reads lengths on the host"
            if asked.cudagraph_mode not in (None, CUDAGraphMode.NONE, automatic):
                raise ValueError(f"cudagraph_mode {asked.cudagraph_mode} cannot work: {reason}")
        mode = self._choose("cudagraph_mode", asked.cudagraph_mode, automatic, reason)
        # Without Triton only stock Dynamo minds the size, and only whether it is 1.
        samples = sample_sizes(min(limits.max_num_batched_tokens, 2**31 if capturable else 3))
        max_rows = {limits.verify_query_len: limits.max_drafting_rows, 1: limits.max_num_seqs}
        return GraphPolicy(mode, self._capture_sizes(limits), max_rows, samples)

    def _capture_sizes(self, limits: Limits) -> list[int]:
        sizes, largest = self.asked.cudagraph_capture_sizes, self.asked.max_cudagraph_capture_size
        most = limits.max_num_batched_tokens
        if sizes is None:
            sizes = default_capture_sizes(min(largest or _LARGEST_CAPTURE, most))
            sizes += [x for x in self.asked.compile_sizes or () if x < sizes[-1]]
            if (
                largest is None and most <= _LARGEST_FULL_STEP
            ):  # a batch job's prefills are all full
                sizes.append(most)
            return sorted(set(sizes))
        if largest is not None and max(sizes, default=0) != largest:
            raise ValueError("max_cudagraph_capture_size must be the largest capture size")
        return sorted({min(size, most) for size in sizes})  # no step is larger
