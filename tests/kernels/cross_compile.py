"""Run an engine whose kernels are compiled for a card that is not there, and never launched.

python -m tests.kernels.cross_compile CHECKPOINT CAPABILITY
"""

import dataclasses
import functools
import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver


class AbsentCard:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """Returns a dict that collects each kernel's compiled variants by name."""
    compiled, launch = {}, JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        compiled.setdefault(self.__name__, {})[kernel.hash] = kernel

    driver.set_active(AbsentCard(capability))
    JITFunction.run = compile_only
    return compiled


def main(folder, capability):
    compiled = compile_instead_of_launching(int(capability))

    from stepgraph.graphs.keys import StepKey
    from stepgraph.kernels.platforms import find_platform, register_platform
    from stepgraph.kernels.twins.attention import Rotation
    from stepgraph.kernels.twins.projection import Norm, Projection
    from tests.engines import small_llm
    from tests.kernels.steps import STEPS, prepared_step, twins

    kernels = dataclasses.replace(find_platform("triton"), device="cpu", capturable=False)
    register_platform("absent", kernels)
    with small_llm(folder, platform="absent", dtype="bfloat16") as llm:
        llm._parts.engine.runner.rehearse(StepKey(64, 8, False, 1, False))
    empty = functools.partial(torch.zeros, dtype=torch.bfloat16)
    into, onward = (
        Projection(empty(1024, 128), None),
        Projection(empty(2048, 1024), None, "silu", True),
    )
    for tokens in (1, 32, 64, 1000):
        norm = Norm("rms", empty(1024), None, 1e-6)
        kernels.add_and_project(empty(tokens, 128), into, empty(tokens, 1024), norm, onward)
    for rows in (STEPS["decode"], [(1, 1, 0)] * 200, [(0, 1100, 0)]):
        batch = prepared_step(twins(), rows, 1, 128, torch.bfloat16).batch
        query, key, value = empty(len(batch.positions), 6, 128).split([4, 1, 1], 1)
        rotation = Rotation(torch.zeros(9, 128), empty(128), empty(128), 1e-6)
        kernels.store_and_attend(query, key, value, rotation, *batch.caches, batch, 1.0, 0)
    shared = {name: max(x.metadata.shared for x in all.values()) for name, all in compiled.items()}
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])
