"""An engine, described for people."""

from collections.abc import Iterable

from stepgraph.runtime.assembly.build import Assembly
from stepgraph.runtime.runner.memory_budget import gib


def explanation(parts: Assembly) -> str:
    choices = [(name, value, f"({why})") for name, (value, why) in parts.plan.choices.items()]
    sections = {
        f"{parts.config.model} as {type(parts.model).__name__}": choices,
        "Compilation": _compilation(parts),
        "CUDA graphs": _graphs(parts),
        "Speculation": list(_speculation(parts)),
        "Parallelism": list(_parallelism(parts)),
        "Memory": _memory(parts),
        "Start-up": [
            (name, f"{seconds:.2f} s")
            for name, seconds in (*parts.seconds.items(), ("in all", sum(parts.seconds.values())))
        ],
    }
    return "\n\n".join(_section(title, lines) for title, lines in sections.items() if lines)


def _compilation(parts: Assembly) -> Iterable[tuple[str, ...]]:
    yield "cache", parts.compiled.cache_outcome
    if summary := parts.compiled.summary:
        uses = summary["piece_uses"]
        yield "pieces", f"{sum(uses)}, of which {len(uses)} distinct"
        for name, count in summary["splits"].items():
            yield f"splits at {name}", str(count)
        for name, count in summary["fusions"].items():
            yield f"fusions by {name}", str(count)


def _graphs(parts: Assembly) -> Iterable[tuple[str, ...]]:
    graphs = parts.engine.runner.graphs
    yield "capture sizes", " ".join(map(str, graphs.policy.sizes)) or "none"
    kinds = {
        "whole decode steps": [x for x in graphs.recordings if x.tokens and x.level is not None],
        "forwards": [key for key in graphs.recordings if key.level is None and not key.part],
        "drafting": [key for key in graphs.recordings if key.part],
        "samplers": [key for key in graphs.recordings if not key.tokens],
    }
    for name, keys in kinds.items():
        if keys:
            segments = sum(graphs.recordings[key].num_segments for key in keys)
            yield name, f"{len(keys)} captured, in {segments} graphs"
    if graphs.recordings:
        yield "time capturing", f"{graphs.seconds:.2f} s"
        yield "memory taken", gib(graphs.bytes_taken)


def _speculation(parts: Assembly) -> Iterable[tuple[str, ...]]:
    asked, policy = parts.config.speculative_config, parts.engine.scheduler.draft_policy
    if asked and policy:
        yield "method", parts.draft.method if parts.draft else str(asked.method)
        yield (
            "drafts a step",
            f"{asked.num_speculative_tokens}, for up to {len(policy.costs)} rows",
        )
        if asked.back_off:
            costs = (
                f"{policy.costs[0]:.2f} for one row, {policy.costs[-1]:.2f} for {len(policy.costs)}"
            )
            yield "tokens a step to break even", costs


def _parallelism(parts: Assembly) -> Iterable[tuple[str, ...]]:
    topology, replicas = parts.topology, parts.config.data_parallel_size
    groups = {
        "shares tensors among": topology.tensor,
        "stages": topology.stages,
        "exchanges tokens among": topology.lockstep,
    }
    for name, group in groups.items():
        if group:
            yield (
                name,
                f"ranks {list(group.ranks)},",
                "by NCCL" if group.channels.card else "by gloo",
            )
    if replicas > 1:
        yield "replica", f"{topology.replica} of {replicas}"


def _memory(parts: Assembly) -> Iterable[tuple[str, ...]]:
    yield "budget", gib(parts.budget.total)
    yield from ((name, gib(size)) for name, size in parts.budget.shares.items())
    limits, blocks = parts.plan.limits, parts.engine.scheduler.pool.num_blocks
    if limits.keeps_keys:
        yield "tokens in the KV cache", f"{blocks // len(limits.windows) * limits.block_size:,}"
    if any(limits.windows):
        yield "windows of the cache groups", " ".join(str(x or "all") for x in limits.windows)


def _section(title: str, lines: Iterable[tuple[str, ...]]) -> str:
    return "\n".join([title, *(f"  {name:<32} {' '.join(rest)}" for name, *rest in lines)])
