"""Run an engine whose kernels are compiled for a card that is not there, and never launched.

python -m tests.kernels.cross_compile CHECKPOINT CAPABILITY
"""

import dataclasses
import json
import sys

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
    from tests.engines import small_llm

    kernels = dataclasses.replace(find_platform("triton"), device="cpu", capturable=False)
    register_platform("absent", kernels)
    with small_llm(folder, platform="absent", dtype="bfloat16") as llm:
        llm._parts.engine.runner.rehearse(StepKey(64, 8, False, 1, False))
    shared = {name: max(x.metadata.shared for x in all.values()) for name, all in compiled.items()}
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])
