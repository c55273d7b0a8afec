"""What a trace took for granted, as far as it concerns the model's author."""

import re
import sys

from stepgraph.compile.dependencies import Dependencies
from stepgraph.compile.dumps.report import Assumptions, for_any_layer
from stepgraph.compile.trace import Trace

_LIBRARIES = {"torch", "stepgraph", "transformers", "batch", "tokens", "function_modes"}
_INTERNAL = re.compile(r"\.__|\._\w*(hook|compiled_call)|\[[a-z]|\(|environ")
"""Python's and nn.Module's own attributes, parts of functions, and the environment."""
_OPAQUE = ("#", "{}", "absent", "the same as")


def assumptions_of(trace: Trace, model_conditions: dict[str, str], max_tokens: int) -> Assumptions:
    """`model_conditions` are the `size_conditions` from before Inductor added its own."""
    dependencies = trace.dependencies
    reads = dependencies.read_values() if isinstance(dependencies, Dependencies) else {}
    values: dict[str, dict[str, None]] = {}
    for name, value in reads.items():
        if _is_the_authors(name, value):
            values.setdefault(for_any_layer(name), {})[value] = None
    return Assumptions(
        max_tokens=max_tokens,
        sizes=list(model_conditions.items()),
        inductor_sizes=[x for x in size_conditions(trace) if x not in model_conditions],
        values=[(name, ", ".join(distinct)) for name, distinct in values.items()],
        num_reads=len(reads),
        uncacheable="" if isinstance(dependencies, Dependencies) else str(dependencies),
    )


def _is_the_authors(name: str, value: str) -> bool:
    """Dumps are shared, so the environment's values stay out: one may be a secret."""
    root = re.split(r"[.\[(]", name)[0]
    is_library = root in _LIBRARIES or root in sys.stdlib_module_names
    is_internal = _INTERNAL.search(name)
    return not (is_library or is_internal or value.startswith(_OPAQUE))


def size_conditions(trace: Trace) -> dict[str, str]:
    """Each condition on the token count so far, and where it was assumed."""
    return {str(condition): x.location for x, condition in trace.token_assumptions()}
