"""What a dump's page says: a section for each question that a model's author has."""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import PurePath

from stepgraph.compile.dumps.document import (
    Block,
    Code,
    Diff,
    Heading,
    LineBreak,
    Link,
    Listing,
    Paragraph,
    Share,
    Table,
    Text,
    with_code,
)
from stepgraph.compile.dumps.report import (
    Assumptions,
    GraphBreak,
    Kernel,
    KernelTime,
    Line,
    PassReport,
    Piece,
    Profile,
    Report,
)

TITLE = "How stepgraph compiled this model"

_MAX_PERIOD = 16
_SMALLEST_SHARE = 0.01
"""A kernel outside the forward gets its own row if it takes this share of the step."""
_CUDAGRAPH_MODES = {
    "NONE": "No step is captured.",
    "FULL": "A step's forward replays as one graph, whatever pieces it has.",
    "FULL_AND_PIECEWISE": "A decode step is one graph. Others are cut at the splitting operations.",
    "FULL_DECODE_ONLY": "A decode step is one graph. The forward of other steps has none.",
    "PIECEWISE": "Every step's graph is cut at the splitting operations.",
}
_DEPYF_PIECE = ".Forward_graph."
_FILE_NOTES = {
    ".BEFORE_PRE_GRAD.": "depyf's copy of a piece as Inductor received it",
    _DEPYF_PIECE: "depyf's copy of a piece as ATen operations",
    ".AFTER_POST_GRAD.": "depyf's copy of a piece after Inductor's passes",
    "depyf/full_code_": "depyf's source for Dynamo's guards and bytecode. The guards are never run",
    "depyf/__transformed": "depyf's source for the forward as Dynamo rewrote it",
    "graphs/0_": "the model as Dynamo traced it",
    "graphs/": "the whole graph after that pass",
    "kernels/": "what Inductor generated for that piece",
    "pieces/": "that piece's graph",
    "trace.json": "the profile's timeline, for ui.perfetto.dev, with the names of this page",
}


def page(report: Report, files: Collection[str]) -> list[Block]:
    """`files` are those beside the page."""
    facts: Text = [Code(report["model"]), " as ", Code(report["model_class"])]
    return [
        Heading(1, TITLE),
        Paragraph([*facts, f", on {report['device']}."]),
        *_pieces(report, files),
        *_fusions(report),
        *_breaks(report),
        *_assumptions(report["assumptions"]),
        *_profile(report.get("profile"), report["pieces"]),
        *_files(files),
    ]


def _say(text: str) -> Paragraph:
    return Paragraph(with_code(text))


def _pieces(report: Report, files: Collection[str]) -> Iterator[Block]:
    yield Heading(2, "Pieces and kernels")
    yield _say(
        "The model is traced once and cut into pieces. Weights are a piece's inputs, so like "
        "layers share one. A forward calls:"
    )
    yield Paragraph([Code(_with_repeats(report["calls"]))])
    for name in files:
        if name.startswith("depyf/full_code_"):
            yield Paragraph(["depyf has ", Link("the whole forward, decompiled", name), "."])
    # depyf numbers the graphs that reach Inductor, which are fewer if its own cache had one.
    depyf_graphs = sorted((x for x in files if _DEPYF_PIECE in x), key=lambda x: (len(x), x))
    compiled = [index for index, x in enumerate(report["pieces"]) if x["generated_code"]]
    by_piece = dict(zip(compiled, depyf_graphs, strict=False))
    for index, piece in enumerate(report["pieces"]):
        depyf_graph = by_piece.get(index) if len(depyf_graphs) >= len(compiled) else None
        yield from _piece(index, piece, files, depyf_graph)


def _piece(
    index: int, piece: Piece, files: Collection[str], depyf_graph: str | None
) -> Iterator[Block]:
    yield Heading(3, f"piece {index}")
    code_file = f"kernels/{index}.py"
    about: Text = [f"It runs {_times(piece['uses'])} in a forward. Its graph is "]
    about += [Link(f"pieces/{index}.py", f"pieces/{index}.py")]
    if code_file in files:
        about += [", and Inductor's code is ", Link(code_file, code_file), "."]
    else:
        about += [". It left Inductor nothing to fuse, so it runs as that graph."]
    if depyf_graph:
        about += [" depyf has it ", Link("as ATen operations", depyf_graph), "."]
    yield Paragraph(about)
    rows: list[list[Text]] = []
    for name, kernel in _numbered(piece["kernels"]):
        shown = Link(name, code_file) if kernel["origin"] == "Inductor" else Code(name)
        rows.append([[shown], [kernel["origin"]], _lines(kernel["lines"])])
    yield Table(["Kernel, in order", "From", "The model's lines in it"], rows)
    yield Listing("The graph", piece["graph"])
    if piece["generated_code"]:
        yield Listing("Inductor's code", piece["generated_code"])


def _numbered(kernels: Iterable[Kernel]) -> Iterator[tuple[str, Kernel]]:
    """Each with its name in a profile, where a piece's second `aten::mm` is "aten::mm #2"."""
    counts: collections.Counter[str] = collections.Counter()
    for kernel in kernels:
        name = kernel["name"]
        counts[name] += 1
        is_repeat = counts[name] > 1 and kernel["origin"] != "Inductor"
        yield f"{name} #{counts[name]}" if is_repeat else name, kernel


def _fusions(report: Report) -> Iterator[Block]:
    yield Heading(2, "Fusions")
    passes = report["gpu_passes"] or report["passes"]
    if report["gpu_passes"]:
        ran = ", ".join(f"`{each['name']}`" for each in report["passes"])
        yield _say(
            f"The passes are for the GPU's kernels, and {f'only {ran}' if ran else 'none'} ran on "
            "the pieces above. Below is what they would do on a GPU, tried on a copy of the graph."
        )
    names = {each["name"] for each in passes}
    if off := [f"`{name}`" for name in report["passes_off"] if name not in names]:
        yield _say(f"These passes were off: {', '.join(off)}. `pass_config` turns them on.")
        if report["device"] == "cpu" and not passes:
            yield _say("`stepgraph inspect MODEL` shows what they would fuse on a GPU.")
    for each in passes:
        yield from _pass(each)


def _pass(report: PassReport) -> Iterator[Block]:
    yield Heading(3, report["name"])
    fused = sum(fusion["count"] for fusion in report["fusions"])
    left = sum(refusal["count"] for refusal in report["refusals"])
    outcome = f"Fused: {fused}. Left: {left}." if fused or left else "This model has no candidate."
    yield _say(f"It fuses {report['about']}. {outcome}")
    for fusion in report["fusions"]:
        yield Paragraph(
            [f"Fused {_times(fusion['count'])}:", LineBreak(), *_lines(fusion["lines"])]
        )
        yield Diff(fusion["before"], fusion["after"])
    if left:
        rows: list[list[Text]] = [
            [[Code(x["operation"]), f" ({x['count']})"], _lines(x["lines"]), with_code(x["reason"])]
            for x in report["refusals"]
        ]
        yield Table(["Not fused", "Line", "Why"], rows)


def _breaks(report: Report) -> Iterator[Block]:
    engine = report["engine"]
    yield Heading(2, "Graph breaks and capture sizes")
    yield _say("Dynamo's trace has no break: a model that needs one is refused.")
    if report["breaks"]:
        rows: list[list[Text]] = [
            [[Code(x["operation"]), f" ({x['count']})"], _lines(x["lines"]), _why_break(x)]
            for x in report["breaks"]
        ]
        yield Table(["The graph is cut at", "Line", "Why"], rows)
    mode = engine["cudagraph_mode"]
    yield _say(
        f"`cudagraph_mode` is `{mode}` ({engine['cudagraph_reason']}). {_CUDAGRAPH_MODES[mode]}"
    )
    sizes = ", ".join(map(str, engine["capture_sizes"])) or "none"
    verb = "would get" if mode == "NONE" else "get"
    yield _say(f"The token counts that {verb} a CUDA graph, and that steps are padded to: {sizes}.")


def _why_break(graph_break: GraphBreak) -> Text:
    if graph_break["is_eager"]:
        return with_code("It is an `@eager` function: it runs in Python, and cuts CUDA graphs too.")
    return with_code("It is one of `splitting_ops`. Cutting there lets layers share a piece.")


def _assumptions(assumptions: Assumptions) -> Iterator[Block]:
    yield Heading(2, "What the trace assumed")
    sizes = assumptions["sizes"]
    yield _say(
        f"The token count is a symbol, and the code serves 1 to {assumptions['max_tokens']:,}. "
        + ("These conditions hold that far." if sizes else "The model put no condition on it.")
    )
    if sizes:
        yield Table(["Condition", "Assumed at"], [[[Code(x)], [where]] for x, where in sizes])
    if conditions := ", ".join(f"`{x}`" for x in assumptions["inductor_sizes"]):
        yield _say(
            f"Inductor chose layouts and index types for {conditions}. One token runs that too."
        )
    if reason := assumptions["uncacheable"]:
        yield Paragraph([f"The model is compiled on every start, because {reason}."])
        return
    yield _say(
        f"The trace read {assumptions['num_reads']:,} objects, functions among them. No guard runs "
        "in a step. Instead each start checks them all, and compiles again if one has changed. "
        "These are the model's own, which are constants in the code. Weights' values are not."
    )
    rows: list[list[Text]] = [[[Code(name)], [value]] for name, value in assumptions["values"]]
    yield Table(["Name", "Value"], rows)


def _profile(profile: Profile | None, pieces: Sequence[Piece]) -> Iterator[Block]:
    yield Heading(2, "Profile")
    if profile is None:
        yield _say("`stepgraph inspect MODEL --profile` adds each kernel's share of a step here.")
        return
    total = sum(kernel["microseconds"] for kernel in profile["kernels"])
    floor = profile["floor_microseconds"]
    yield _say(
        f"A decode step of batch size {profile['batch_size']} at a context of "
        f"{profile['context']:,} tokens, without CUDA graphs. Its kernels take {total:,.0f} µs. "
        f"The memory floor, the time to read its weights and KV cache once at the measured "
        f"{profile['bytes_per_second'] / 1e9:,.0f} GB/s, is {floor:,.1f} µs: {floor / total:.0%} "
        "of that. A kernel's floor is shown where the bytes that it must read are known."
    )
    kernels = sorted(profile["kernels"], key=lambda kernel: -kernel["microseconds"])
    columns = ["Where", "Kernel", "Calls", "µs", "Share of the step", "Floor, µs", "Floor / time"]
    least = _SMALLEST_SHARE * total
    lines = {
        (f"piece {index}", name): kernel["lines"]
        for index, piece in enumerate(pieces)
        for name, kernel in _numbered(piece["kernels"])
    }
    rows = [
        _kernel_time(x, total, lines.get((x["place"], x["operation"] or x["kernel"]), []))
        for x in kernels
        if x["place"] or x["microseconds"] >= least
    ]
    if rest := [x for x in kernels if not x["place"] and x["microseconds"] < least]:
        others = KernelTime(
            place="",
            operation="",
            kernel=f"{len(rest)} smaller ones",
            calls=sum(x["calls"] for x in rest),
            microseconds=sum(x["microseconds"] for x in rest),
            floor_microseconds=None,
        )
        rows.append(_kernel_time(others, total, []))
    yield Table(columns, rows)


def _kernel_time(kernel: KernelTime, total: float, lines: Sequence[Line]) -> list[Text]:
    names = dict.fromkeys(filter(None, (kernel["operation"], kernel["kernel"])))
    titles: list[Text] = [[Code(name)] for name in names]
    time = kernel["microseconds"]
    floor = kernel["floor_microseconds"]
    return [
        [kernel["place"] or "outside the forward"],
        _stacked([*titles, *(_lines([line]) for line in lines)]),
        [f"{kernel['calls']:g}"],
        [f"{time:,.1f}"],
        [Share(time / total)],
        [] if floor is None else [f"{floor:,.1f}"],
        [] if floor is None or not time else [f"{floor / time:.0%}"],
    ]


def _files(files: Collection[str]) -> Iterator[Block]:
    yield Heading(2, "Files")
    rows: list[list[Text]] = []
    for name in sorted(files):
        notes = (note for part, note in _FILE_NOTES.items() if part in name)
        rows.append([[Link(name, name)], [next(notes, "depyf's copy of another stage")]])
    yield Table(["File", "What it holds"], rows)
    if not any(name.startswith("depyf/") for name in files):
        yield _say("depyf's files and the whole graphs need a trace: `stepgraph inspect MODEL`.")


def _lines(lines: Iterable[Line]) -> Text:
    return _stacked([f"{PurePath(file).name}:{n} ", Code(text)] for file, n, text in lines)


def _stacked(texts: Iterable[Text]) -> Text:
    return [span for text in texts for span in (LineBreak(), *text)][1:]


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _with_repeats(calls: Sequence[str]) -> str:
    """As in "piece 0, 27 x (attention, piece 1), attention, piece 2"."""
    parts = []
    while calls:
        runs = [(_count_repeats(calls, period), period) for period in range(1, _MAX_PERIOD + 1)]
        count, period = max(runs, key=lambda run: (run[0] - 1) * run[1])
        unit = ", ".join(calls[:period])
        parts.append(f"{count} x ({unit})" if count > 1 else unit)
        calls = calls[count * period :]
    return ", ".join(parts)


def _count_repeats(calls: Sequence[str], period: int) -> int:
    count = 1
    while calls[count * period : (count + 1) * period] == calls[:period]:
        count += 1
    return count
