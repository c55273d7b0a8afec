"""How the model is compiled and captured in CUDA graphs, and whose kernels run."""

import dataclasses
import enum
from typing import Annotated, Any

from stepgraph.config import checks
from stepgraph.config.fields import (
    Check,
    argument_group,
    check_fields,
    documented,
    integer_in,
    nested,
    one_of,
)
from stepgraph.config.scheduler import MAX_BATCHED_TOKENS


class CompilationMode(enum.IntEnum):
    """How much of the compiler is used. The names and numbers are vLLM's."""

    NONE = 0
    STOCK_TORCH_COMPILE = 1
    DYNAMO_TRACE_ONCE = 2
    PIECEWISE = 3
    VLLM_COMPILE = 3


class CUDAGraphMode(enum.Enum):
    """Which steps are captured in CUDA graphs, and whether whole or in pieces."""

    NONE = 0
    PIECEWISE = 1
    FULL = 2
    FULL_DECODE_ONLY = 3
    FULL_AND_PIECEWISE = 4


def _member_of(enum_class: type[enum.Enum]) -> Check:
    """Takes a member, its name in any case, or its number."""

    def check(name: str, value: Any) -> enum.Enum:
        try:
            return enum_class[value.upper()] if isinstance(value, str) else enum_class(value)
        except (KeyError, ValueError):
            members = ", ".join(f"{member.name} ({member.value})" for member in enum_class)
            checks.refuse(name, f"one of {members}", value)

    return check


def _token_counts(name: str, value: Any) -> list[int]:
    sizes = checks.listed(name, value)
    return sorted(
        {checks.integer(f"a size in {name}", size, 1, MAX_BATCHED_TOKENS) for size in sizes}
    )


def _op_names(name: str, value: Any) -> list[str]:
    return [checks.text(name, op) for op in checks.listed(name, value)]


@documented
@dataclasses.dataclass(kw_only=True)
class CompilationConfig:
    """How the model is compiled and captured. What is left at None is chosen automatically."""

    mode: Annotated[
        CompilationMode | None,
        _member_of(CompilationMode),
        "0: no compiler. 1: stock torch.compile. 2: traced once. 3: traced once, in pieces.",
    ] = None
    cudagraph_mode: Annotated[
        CUDAGraphMode | None,
        _member_of(CUDAGraphMode),
        "Which steps are captured in CUDA graphs, and whether whole or in pieces.",
    ] = None
    cudagraph_capture_sizes: Annotated[
        list[int] | None, _token_counts, "The token counts that get a CUDA graph."
    ] = None
    max_cudagraph_capture_size: Annotated[
        int | None,
        integer_in(1, MAX_BATCHED_TOKENS),
        "The largest token count that gets a CUDA graph.",
    ] = None
    compile_sizes: Annotated[
        list[int] | None,
        _token_counts,
        "The token counts that get compiled pieces of their own, in mode 3.",
    ] = None
    splitting_ops: Annotated[
        list[str] | None,
        _op_names,
        "The 'namespace::name' of each operation to cut the model at; by default attention.",
    ] = None
    cache_dir: Annotated[
        str | None,
        checks.path,
        "The compile cache's folder; by default $STEPGRAPH_CACHE_DIR or ~/.cache/stepgraph.",
    ] = None
    debug_dump_path: Annotated[
        str | None, checks.path, "A folder to write the traced and the generated code to."
    ] = None
    pass_config: Annotated[
        dict[str, bool] | None,
        checks.mapping,
        "Turns fusion passes on or off by name, such as {'fuse_norms': False}.",
    ] = None
    inductor_compile_config: Annotated[
        dict[str, Any] | None, checks.mapping, "Options for Inductor."
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)


def _config_or_mode(name: str, value: Any) -> CompilationConfig:
    if isinstance(value, int):
        value = {"mode": value}
    return nested(CompilationConfig)(name, value)


@argument_group
class CompilationArguments:
    """Compilation and kernels"""

    enforce_eager: Annotated[bool, checks.flag, "Use no compiler and no CUDA graphs."] = False
    compilation_config: Annotated[
        CompilationConfig,
        _config_or_mode,
        "A CompilationConfig, a dict of its fields, or the number of its mode.",
    ] = dataclasses.field(default_factory=CompilationConfig)
    platform: Annotated[
        str | None,
        checks.text,
        "Whose kernels run; by default 'triton' on a GPU, and else 'torch'.",
    ] = None
    attention_backend: Annotated[
        str | None,
        one_of("paged", "flex"),
        "'paged' by default. 'flex' is PyTorch's FlexAttention, which runs outside the graphs.",
    ] = None
    disable_cascade_attn: Annotated[
        bool,
        checks.flag,
        "Have each sequence read a shared prefix by itself, and never together with others.",
    ] = False
    batch_invariant: Annotated[
        bool,
        checks.flag,
        "Make a greedy or seeded request's results the same to the bit in any batch.",
    ] = False
