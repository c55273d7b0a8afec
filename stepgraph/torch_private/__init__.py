"""Every use of torch's private APIs. Written for torch 2.11 to 2.14.

The compiler's modules take seconds to import, so each function imports what it needs.
"""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils import _pytree

_INDUCTOR_DEFAULTS = {
    "compile_threads": 1,  # a pool of workers takes longer to start than a few kernels to compile
    "deterministic": True,  # no tile sizes chosen by timing, which would change the bits
    "triton.autotune_pointwise": False,
    "triton.cudagraphs": False,
    "fx_graph_cache": True,  # an artifact cannot be saved without it
    "force_disable_caches": False,
}


def map_tensors(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to the tensors in nested tuples, lists and dicts."""

    def apply(leaf: Any, *rest: Any) -> Any:
        return function(leaf, *rest) if isinstance(leaf, Tensor) else leaf

    return _pytree.tree_map(apply, tree, *others)


def own_tensors(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """A module's own parameters, buffers and tensor attributes. The public methods are slower."""
    members = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return [(name, value) for name, value in members if isinstance(value, Tensor)]


def standalone_process_group(
    backend: Any, store: Any, ranks: Sequence[int], device: torch.device
) -> Any:
    """A group over a gloo or NCCL `backend`, whose ranks need not be in the default group."""
    from torch.distributed import distributed_c10d

    group = distributed_c10d.ProcessGroup(store, backend.rank(), backend.size())
    kind = getattr(distributed_c10d.ProcessGroup.BackendType, backend.name().upper())
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)
    # Collectives look a peer up here.
    distributed_c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(ranks)}
    return group


def forget_process_group(group: Any) -> None:
    """Drop torch's reference to a `standalone_process_group`."""
    from torch.distributed import distributed_c10d

    distributed_c10d._world.pg_group_ranks.pop(group, None)


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage over `size` bytes at `address`, which it does not own or free."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def unowned(tensor: Tensor) -> Tensor:
    """The same view of the same memory, without keeping that memory allocated."""
    held = tensor.untyped_storage()
    storage = storage_at(held.data_ptr(), held.nbytes(), tensor.device)
    view = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.new_empty(0).set_(storage, *view)


def op_name(target: object) -> str | None:
    """The "namespace::name" of `target`, if it is a registered operation."""
    target = getattr(target, "_overloadpacket", target)
    return target._qualified_op_name if isinstance(target, torch._ops.OpOverloadPacket) else None


def is_lazily_filled(value: object) -> bool:
    """Whether it gains attributes as they are first asked for, as `torch.ops.aten.add` does."""
    return isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OperatorBase)


def op_may_mutate(target: object) -> bool:
    if isinstance(target, torch._ops.HigherOrderOperator):  # it runs code that we cannot see
        return True
    packet = getattr(target, "_overloadpacket", target)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    return any(schema.is_mutable for schema in packet._schemas.values())


def op_argument_names(name: str) -> list[str]:
    """Those of an operation that has one overload."""
    return [argument.name for argument in torch._C._get_schema(name, "").arguments]


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


@contextlib.contextmanager
def profiler_range(name: str) -> Iterator[None]:
    """`record_function`, without the range "CompiledFxGraph None" that Inductor would add."""
    profiler: Any = torch.autograd.profiler
    with profiler.record_function(name), mock.patch.object(profiler, "_is_profiler_enabled", False):
        yield


def needs_only_shapes(tensor: Tensor) -> bool:
    """Whether it is a fake tensor whose operations no graph records, as in Dynamo's examples."""
    is_recorded = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return isinstance(tensor, torch._subclasses.FakeTensor) and not is_recorded


def require_equal(size: int, other: int) -> None:
    """Tell the tracer that two dynamic sizes are equal."""
    torch._check(size == other)


def mark_dynamic(tensor: Tensor, *dimensions: int) -> None:
    import torch._dynamo

    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def trace(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    arguments: Sequence[Any],
    decompiler: contextlib.AbstractContextManager[None],
) -> Any:
    """Call `function` under Dynamo as one graph. What the trace cannot follow is a `ValueError`.

    `decompiler` exits before Dynamo's compiled code is discarded, so it can still read that code.
    """
    import torch._dynamo
    from torch.fx.experimental import _config as shape_config

    with (
        # Otherwise `if n > 1` is assumed true, and leaves no guard.
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(automatic_dynamic_shapes=False, specialize_float=True),
        _untraceable_as_value_error(),
        compiled_in_isolation(function, backend=backend) as compiled,
        decompiler,
    ):
        return compiled(*arguments)


@contextlib.contextmanager
def compiled_in_isolation(
    function: Any, backend: Callable[..., Any]
) -> Iterator[Callable[..., Any]]:
    """`torch.compile` on a copy of the code, so engines share no guards or recompile limits."""
    import torch._dynamo

    function.__code__ = function.__code__.replace()
    # Dynamo keeps every backend until the process ends, and this one may refer to the weights.
    backend_reference = weakref.ref(backend)

    def weak_backend(graph: fx.GraphModule, inputs: list[Any]) -> Any:
        live_backend = backend_reference()
        assert live_backend is not None
        return live_backend(graph, inputs)

    try:
        yield torch.compile(function, fullgraph=True, backend=weak_backend)
    finally:
        torch._dynamo.eval_frame.reset_code(function.__code__)


@contextlib.contextmanager
def stock_settings() -> Iterator[None]:
    """Allow more recompilations: Dynamo specializes on sizes of 1, and a step has several sizes."""
    import torch._dynamo

    with torch._dynamo.config.patch(recompile_limit=32), _untraceable_as_value_error():
        yield


@contextlib.contextmanager
def flex_compile_settings() -> Iterator[None]:
    """Settings for calling a compiled FlexAttention, which may recompile on any call."""
    import torch._dynamo
    from torch.fx.experimental import _config as shape_config

    with (
        # Sizes that happen to be equal in the first call must not be assumed equal in all.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
        _restoring_triton_cache_dir(),
    ):
        yield


@contextlib.contextmanager
def _restoring_triton_cache_dir() -> Iterator[None]:
    """Inductor sets TRITON_CACHE_DIR when it compiles, which would move the user's Triton cache."""
    was_set = "TRITON_CACHE_DIR" in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("TRITON_CACHE_DIR", None)


@contextlib.contextmanager
def _untraceable_as_value_error() -> Iterator[None]:
    from torch._dynamo import exc

    try:
        yield
    except exc.BackendCompilerFailed as error:
        raise error.inner_exception from None
    except exc.TorchDynamoException as error:
        frames = getattr(error, "real_stack", None)
        location = (
            f"{frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})" if frames else "?"
        )
        cause = str(error).strip().splitlines()[0]
        raise ValueError(
            f"the model cannot be traced as one graph at {location}: {cause}. Change that line, "
            "move it into a @stepgraph.eager function, or pass enforce_eager=True"
        ) from error


@dataclass(frozen=True)
class SizeAssumption:
    """Something that compiled code takes for granted about dynamic sizes."""

    condition: Any  # a SymPy expression
    location: str  # the source line that made the assumption


def size_assumptions(size: torch.SymInt) -> list[SizeAssumption]:
    """The assumptions made so far by the trace that `size` belongs to."""
    return [
        SizeAssumption(guard.expr, str(guard.sloc.maybe_user_loc or guard.sloc.framework_loc))
        for guard in size.node.shape_env.guards
    ]


def symbol_of(size: torch.SymInt) -> Any:
    """A size's original SymPy symbol, even if the trace has since replaced it."""
    return size.node._expr


def expression_of(size: int | torch.SymInt) -> Any:
    """A size as a SymPy expression, after the replacements that the trace has made."""
    import sympy

    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def inductor_options(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return _INDUCTOR_DEFAULTS | dict(overrides)


def inductor_option_names() -> list[str]:
    import torch._inductor

    return torch._inductor.list_options()


def compile_piece(
    piece: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any], static: bool
) -> tuple[Callable[..., Any], bytes]:
    """Compile with Inductor. Returns the function, and the bytes that `load_piece` takes."""
    import torch._functorch.config
    import torch._inductor
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    with (
        torch._inductor.config.patch(inductor_options(options)),
        torch._functorch.config.patch(enable_autograd_cache=True, strict_autograd_cache=True),
    ):
        shapes: Any = "from_example_inputs" if static else "from_graph"
        try:
            artifact = torch._inductor.standalone_compile(
                piece, list(examples), dynamic_shapes=shapes, aot=True
            )
        except BypassAOTAutogradCache as error:
            raise ValueError(
                f"the compiled model cannot be saved ({error}); move that call into a "
                "@stepgraph.eager function, or pass compilation_config=1"
            ) from error
        return artifact, artifact.serialize()  # type: ignore[attr-defined]


def load_piece(data: bytes, options: Mapping[str, Any]) -> Callable[..., Any]:
    import torch._inductor.config
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    with torch._inductor.config.patch(inductor_options(options)):
        return AOTCompiledArtifact.deserialize(data)


def inductor_backend() -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx


@contextlib.contextmanager
def generated_code() -> Iterator[list[str]]:
    """Collects the source of each module that Inductor generates or finds in its caches.

    A comment names the graph's nodes before each call, as Inductor's own does for all but C++.
    """
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.graph import GraphLowering
    from torch._inductor.utils import get_kernel_metadata
    from torch._inductor.virtualized import V

    define_kernel = CppScheduling.define_kernel

    def define_with_comment(self: Any, source: str, nodes: Any, *rest: Any, **named: Any) -> Any:
        wrapper = V.graph.wrapper_code
        wrapper.make_comment(get_kernel_metadata(nodes, wrapper)[0])
        return define_kernel(self, source, nodes, *rest, **named)

    sources: list[str] = []
    with (
        mock.patch.object(GraphLowering, "save_output_code", sources.append),
        mock.patch.object(CppScheduling, "define_kernel", define_with_comment),
    ):
        yield sources


def code_loader() -> Any:
    """The function with which Inductor loads a generated module. depyf replaces it."""
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load_by_key_path


def using_code_loader(loader: Any) -> contextlib.AbstractContextManager[Any]:
    from torch._inductor.codecache import PyCodeCache

    return mock.patch.object(PyCodeCache, "load_by_key_path", loader)
