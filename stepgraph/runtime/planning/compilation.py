"""Choosing the compilation mode, the passes and the splitting operations."""

import logging
from pathlib import Path

import torch

from stepgraph import torch_private
from stepgraph.compile import toolchain
from stepgraph.compile.passes import PASSES
from stepgraph.compile.program import find_op
from stepgraph.compile.settings import CompileSettings
from stepgraph.config import CompilationConfig, CompilationMode, EngineConfig, checks
from stepgraph.kernels.attention.ops import ATTENTIONS
from stepgraph.kernels.moe.ops import MOE_COMPUTE
from stepgraph.kernels.recurrent.ops import RECURRENT_OPS
from stepgraph.kernels.sparse_attention.ops import SPARSE_OPS
from stepgraph.models.backbone import Backbone, is_built_in
from stepgraph.runtime.limits import Limits
from stepgraph.runtime.planning.choices import Choices
from stepgraph.runtime.planning.device import has_triton, missing_for_triton

logger = logging.getLogger("stepgraph")

_DEFAULT_SPLITTING_OPS = ATTENTIONS + RECURRENT_OPS + SPARSE_OPS


def choose_splitting_ops(asked: CompilationConfig) -> tuple[str, ...]:
    if asked.splitting_ops is None:
        return _DEFAULT_SPLITTING_OPS
    for name in asked.splitting_ops:
        try:
            find_op(name)
        except (AttributeError, RuntimeError):
            checks.refuse("an entry of splitting_ops", "a registered 'namespace::name'", name)
    return tuple(sorted(set(asked.splitting_ops)))


def choose_compilation(
    config: EngineConfig,
    device: torch.device,
    limits: Limits,
    splitting_ops: tuple[str, ...],
    has_fused_kernels: bool,
    choices: Choices,
) -> CompileSettings:
    asked = config.compilation_config
    mode = _choose_mode(config, device, choices)
    traces = mode >= CompilationMode.DYNAMO_TRACE_ONCE
    has_effect = {
        "compile_sizes": mode is CompilationMode.PIECEWISE,
        "debug_dump_path": traces,
        "inductor_compile_config": mode is not CompilationMode.NONE,
    }
    for name in has_effect:
        if getattr(asked, name) and not has_effect[name]:
            raise ValueError(f"{name} has no effect in compilation mode {mode.name}")
    for size in asked.compile_sizes or ():
        checks.integer("a size in compile_sizes", size, 1, limits.max_num_batched_tokens)
    inductor_options = asked.inductor_compile_config or {}
    if inductor_options:  # listing the known ones imports Inductor
        known = torch_private.inductor_option_names()
        for name in inductor_options:
            if name not in known:
                raise ValueError(f"unknown Inductor option {name!r}; {checks.nearest(name, known)}")

    wants_passes = has_fused_kernels or config.batch_invariant
    pass_config = asked.pass_config or {}
    passes = _choose_passes(pass_config, traces, wants_passes, choices)
    gpu_passes = tuple(name for name in PASSES if pass_config.get(name, True))
    if config.enable_dbo and MOE_COMPUTE not in splitting_ops:  # a half's forward pauses there
        splitting_ops += (MOE_COMPUTE,)
    return CompileSettings(
        mode=mode,
        splitting_ops=splitting_ops if mode is CompilationMode.PIECEWISE else (),
        passes=passes,
        compile_sizes=tuple(asked.compile_sizes or ()),
        inductor_options=inductor_options,
        max_tokens=limits.max_num_batched_tokens,
        dump_path=Path(asked.debug_dump_path).expanduser() if asked.debug_dump_path else None,
        gpu_passes=gpu_passes if device.type != "cuda" and gpu_passes != passes else (),
    )


def choose_last_tokens_only(
    config: EngineConfig,
    model_class: type[Backbone],
    compilation: CompileSettings,
    limits: Limits,
    choices: Choices,
) -> bool:
    """Whether a long step's last layer may leave out the tokens that nothing is sampled from."""
    speculation = config.speculative_config
    obstacle = None
    if not limits.generates:
        obstacle = "pooling reads every token's hidden state"
    elif config.enable_dbo:
        obstacle = "with enable_dbo, a long step runs in halves"
    elif set(compilation.splitting_ops) != set(_DEFAULT_SPLITTING_OPS):
        obstacle = "it needs mode 3 with the default splitting_ops"
    elif not is_built_in(model_class):
        obstacle = "a user's model may mix or record tokens after its last attention"
    elif model_class.has_sparse_attention:
        obstacle = "sparse attention has no work list to shorten"
    elif config.enable_lora:
        obstacle = "LoRA finds a token's adapter by its index in the step"
    elif config.enable_eplb:
        obstacle = "its padding repeats a real token, which would count as an expert's load"
    elif limits.num_pipeline_stages > 1:
        obstacle = "a pipeline's stages pass every token on"
    elif speculation and speculation.has_model:
        obstacle = "the drafter may read every token's hidden state"
    reason = obstacle or "only a row's last token needs that layer's output"
    return choices.choose("last layer on last tokens", None, obstacle is None, reason)


def choose_precompilation(
    config: EngineConfig, model_class: type[Backbone], limits: Limits, has_fused_kernels: bool
) -> bool:
    """Whether steps may run with their Triton kernels left out, to compile those all at once.

    A user's code and the pooler could keep the uninitialized values, or index with them. Ranks
    would have to agree on which of them compiles.
    """
    has_only_our_code = is_built_in(model_class) and not config.logits_processors
    return has_fused_kernels and has_only_our_code and limits.generates and config.world_size == 1


def choose_compiling_while_loading(
    config: EngineConfig,
    model_class: type[Backbone],
    compilation: CompileSettings,
    is_quantized: bool,
) -> bool:
    """Whether nothing before the end of the model's compilation needs the weights' values.

    Quantized weights get their shapes as they load, and the features named here read the model.
    """
    reads_model = config.speculative_config or config.kv_transfer_config
    is_speech = model_class.modality == "audio"
    is_plain = is_built_in(model_class) and model_class.finish_loading is Backbone.finish_loading
    return (
        compilation.mode >= CompilationMode.DYNAMO_TRACE_ONCE
        and config.load_format != "dummy"
        and config.world_size == 1
        and is_plain
        and not (reads_model or is_speech or is_quantized)
    )


def _choose_mode(config: EngineConfig, device: torch.device, choices: Choices) -> CompilationMode:
    asked = config.compilation_config.mode
    obstacle = _obstacle_to_compiling(config, device)
    if obstacle is None:
        return choices.choose("mode", asked, CompilationMode.PIECEWISE, "the default")
    if asked:
        raise ValueError(f"compilation mode {asked.name} cannot work: {obstacle}")
    if asked is None and not config.enforce_eager:
        logger.warning("running uncompiled: %s", obstacle)
    return choices.choose("mode", asked, CompilationMode.NONE, obstacle)


def _obstacle_to_compiling(config: EngineConfig, device: torch.device) -> str | None:
    if config.enforce_eager:
        return "enforce_eager is set"
    if device.type == "cpu":
        return toolchain.missing_for_cpu()
    if device.type == "cuda":
        return missing_for_triton(config) if has_triton() else "Inductor needs Triton on a GPU"
    if config.compilation_config.mode is None:
        return f"Inductor is untested on {device.type}"
    return None


def _choose_passes(
    asked: dict[str, bool], traces: bool, wants_passes: bool, choices: Choices
) -> tuple[str, ...]:
    for name, enabled in asked.items():
        if name not in PASSES:
            raise ValueError(f"pass_config has no {name!r}; {checks.nearest(name, PASSES)}")
        if checks.flag(f"pass_config[{name!r}]", enabled) and not traces:
            raise ValueError(f"the pass {name} needs compilation mode 2 or 3")

    automatic = traces and wants_passes
    reason = "only Triton with paged attention has fused kernels, and batch_invariant needs them"
    if not traces:
        reason = "the model is not traced"
    return tuple(x for x in PASSES if choices.choose(f"pass {x}", asked.get(x), automatic, reason))
