"""All that a dump's page says, as JSON. A cache entry keeps it. This module imports no torch."""

import re
from typing import NotRequired, TypedDict

REPORT_VERSION = 1

Line = tuple[str, int, str]
"""A file, a line's number in it, and that line's text."""


class EngineFacts(TypedDict):
    """What the engine around the compiler has chosen."""

    model: str
    cudagraph_mode: str
    cudagraph_reason: str
    capture_sizes: list[int]


class Kernel(TypedDict):
    name: str
    origin: str  # "stepgraph", "Inductor", "PyTorch" or "custom operation"
    lines: list[Line]


class Piece(TypedDict):
    uses: int
    kernels: list[Kernel]  # in the order that they run
    graph: str
    generated_code: str  # empty if it needed no Inductor


class Fusion(TypedDict):
    """The rewrites that a pass made at the same lines of the model."""

    count: int
    lines: list[Line]
    before: list[str]  # of the first one
    after: list[str]


class Refusal(TypedDict):
    count: int
    lines: list[Line]
    operation: str
    reason: str


class PassReport(TypedDict):
    name: str
    about: str
    fusions: list[Fusion]
    refusals: list[Refusal]


class GraphBreak(TypedDict):
    operation: str
    count: int
    lines: list[Line]
    is_eager: bool  # whether it is an `@eager` function, and not one of `splitting_ops`


class Assumptions(TypedDict):
    max_tokens: int
    sizes: list[tuple[str, str]]  # a condition, and where it was assumed
    inductor_sizes: list[str]
    values: list[tuple[str, str]]  # a name, with * for any layer's number, and its values
    num_reads: int
    uncacheable: str  # why the reads cannot be checked, if they cannot


class KernelTime(TypedDict):
    place: str  # a piece, a splitting operation, or "" for outside the model
    operation: str
    kernel: str
    calls: float  # in a step, as the times are
    microseconds: float
    floor_microseconds: float | None  # None where the bytes that it must read are not known


class Profile(TypedDict):
    """Of a decode step."""

    batch_size: int
    context: int
    bytes_per_second: float
    floor_microseconds: float
    kernels: list[KernelTime]


class Report(TypedDict):
    version: int
    model: str
    model_class: str
    device: str
    engine: EngineFacts
    calls: list[str]  # of one forward
    pieces: list[Piece]
    passes: list[PassReport]
    passes_off: list[str]
    gpu_passes: list[PassReport]
    """What a GPU's passes would do, if the device has others."""
    breaks: list[GraphBreak]
    assumptions: Assumptions
    profile: NotRequired[Profile]


def for_any_layer(name: str) -> str:
    """As in "model.layers.*.eps"."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)
