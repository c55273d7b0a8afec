"""An engine, described for people: the text of `LLM.explain`."""

from collections.abc import Iterable, Iterator

from stepgraph.runtime.assembly.engine import Engine
from stepgraph.runtime.assembly.shared_prefixes import sharing_layers
from stepgraph.runtime.builder import ExplainSections
from stepgraph.runtime.runner.memory_budget import gib

_Line = tuple[str, ...]


def explanation(engine: Engine) -> str:
    sections: ExplainSections = {
        f"{engine.config.model} as {type(engine.model).__name__}": _choices(engine),
        "Compilation": _compilation(engine),
        "CUDA graphs": _graphs(engine),
    }
    if engine.plan.task == "generate":
        sections["Shared prefixes"] = _shared_prefixes(engine)
    for builder in engine.builders:
        sections |= builder.explain()
    if names := engine.config.without_effect:
        sections["Arguments of vLLM's"] = [(name, "has no effect") for name in names]
    sections["Memory"] = _memory(engine)
    sections["Start-up"] = _startup(engine)
    return "\n\n".join(_section(title, lines) for title, lines in sections.items())


def _choices(engine: Engine) -> Iterator[_Line]:
    for name, choice in engine.plan.choices.items():
        yield name, choice.value, f"({choice.reason})"


def _compilation(engine: Engine) -> Iterator[_Line]:
    yield "cache", engine.compiled.cache_outcome
    if summary := engine.compiled.summary:
        uses = summary["piece_uses"]
        yield "pieces", f"{sum(uses)}, of which {len(uses)} distinct"
        for name, count in summary["splits"].items():
            yield f"splits at {name}", str(count)
        for name, count in summary["fusions"].items():
            yield f"fusions by {name}", str(count)


def _graphs(engine: Engine) -> Iterator[_Line]:
    graphs = engine.core.runner.graphs
    captured = graphs.captured_graphs
    yield "capture sizes", " ".join(map(str, graphs.policy.sizes)) or "none"
    kinds = {
        "whole decode steps": [x for x in captured if x.num_tokens and x.sampler_level is not None],
        "forwards": [x for x in captured if x.sampler_level is None and not x.part],
        "drafting": [x for x in captured if x.part],
        "samplers": [x for x in captured if not x.num_tokens],
    }
    for name, keys in kinds.items():
        if keys:
            num_segments = sum(captured[key].num_segments for key in keys)
            yield name, f"{len(keys)} captured, in {num_segments} graphs"
    if captured:
        yield "time capturing", f"{graphs.capture_seconds:.2f} s"
        yield "memory taken", gib(graphs.capture_bytes)


def _shared_prefixes(engine: Engine) -> Iterator[_Line]:
    num_layers = len(sharing_layers(engine.model, engine.plan))
    reason = "those without a sliding window"
    if not engine.plan.graphs.shares_prefixes:
        reason = f"disable_cascade_attn: {engine.plan.choices['disable_cascade_attn'].reason}"
    yield "layers that read them once", str(num_layers), f"({reason})"
    stats = engine.core.scheduler.prefix_stats
    percent = 100 * stats.saved_tokens / max(stats.decode_kv_tokens, 1)
    total = f"of decoding's {stats.decode_kv_tokens:,} so far ({percent:.0f}%)"
    yield "token reads saved", f"{stats.saved_tokens:,}", total


def _memory(engine: Engine) -> Iterator[_Line]:
    yield "budget", gib(engine.budget.total)
    for name, size in engine.budget.usage.items():
        yield name, gib(size)

    config = engine.cache.config
    if num_groups := sum(manager.grows for manager in config.managers):
        blocks_per_group = engine.core.scheduler.pool.num_blocks // num_groups
        tokens = f"{blocks_per_group * config.limits.block_size:,}"
        if not engine.cache.block_bytes:
            tokens += " (without attention layers, blocks only index the snapshots)"
        yield "tokens in the KV cache", tokens
    if states := engine.core.scheduler.states:
        use = f"(up to {states.max_running:,} for running sequences, and the rest for snapshots)"
        yield "recurrent states", f"{states.pool.num_blocks:,}", use
    if config.single_group_reason:
        yield "cache groups", f"one, of all tokens ({config.single_group_reason})"
    elif len(config.managers) > 1 or any(manager.frees_blocks for manager in config.managers):
        yield "cache groups", ", ".join(manager.describe() for manager in config.managers)


def _startup(engine: Engine) -> Iterator[_Line]:
    for name, seconds in engine.startup_seconds.items():
        yield name, f"{seconds:.2f} s"
    yield "in all", f"{sum(engine.startup_seconds.values()):.2f} s"


def _section(title: str, lines: Iterable[_Line]) -> str:
    return "\n".join([title, *(f"  {name:<32} {' '.join(rest)}" for name, *rest in lines)])
