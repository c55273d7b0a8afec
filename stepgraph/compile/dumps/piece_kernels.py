"""The kernels that a compiled piece launches, and the model's lines in each."""

import re
from collections.abc import Iterator

from torch import fx

from stepgraph.compile.dumps.report import Kernel
from stepgraph.compile.passes.matching import calls, is_tensor, operation_name
from stepgraph.compile.source_lines import lines_of

_SOURCE_NODES = re.compile(r"\s*# [\w ]*Source Nodes: \[(.*?)\]")
_LAUNCH = re.compile(
    r"\s*(?:\w+ = )?(?:(?P<generated>(?:cpp|triton)_\w+)(?:\.run)?"
    r"|extern_kernels\.(?P<library>\w+)|torch\.ops\.(?P<op>\w+\.\w+)\.\w+)\("
)
_VIEWS = "chunk expand flatten getattr permute reshape split squeeze t transpose unflatten view"


def piece_kernels(piece: fx.GraphModule, generated_code: str) -> list[Kernel]:
    working = {node.name: node for node in piece.graph.nodes if _does_work(node)}
    if not generated_code:
        return [_kernel(operation_name(node), [node]) for node in working.values()]

    kernels = []
    seen: set[str] = set()
    for launch, names in _launches(generated_code):
        if name := launch["generated"]:
            nodes = [working[x] for x in names if x in working]
            kernels.append(Kernel(name=name, origin="Inductor", lines=[*lines_of(nodes)]))
        else:
            # Inductor also names the nodes that made a library call's inputs.
            nodes = [working[x] for x in names if x in working and x not in seen]
            operation = launch["op"] or f"aten.{launch['library']}"
            kernels.append(_kernel(operation.replace(".", "::"), nodes))
        seen.update(names)
    return kernels


def _launches(generated_code: str) -> Iterator[tuple[re.Match[str], list[str]]]:
    """Each call in Inductor's wrapper, with the nodes that the comment before it names."""
    names: list[str] = []
    for line in generated_code.rpartition("def call(")[2].splitlines():
        if comment := _SOURCE_NODES.match(line):
            names = comment[1].split(", ")
        elif launch := _LAUNCH.match(line):
            yield launch, names
            names = []


def _kernel(name: str, nodes: list[fx.Node]) -> Kernel:
    namespace = name.rpartition("::")[0]
    origins = {"": "PyTorch", "aten": "PyTorch", "stepgraph": "stepgraph"}
    origin = origins.get(namespace, "custom operation")
    return Kernel(name=name, origin=origin, lines=[*lines_of(nodes)])


def _does_work(node: fx.Node) -> bool:
    if not calls(node, node.target) or operation_name(node) in _VIEWS.split():
        return False
    if operation_name(node) == "getitem" and not is_tensor(node.args[0]):
        return False
    is_size = not any(map(is_tensor, (node, *node.all_input_nodes)))
    return not is_size and operation_name(node) != "size"
