"""What the launchers need to know of the GPU that they launch on."""

import functools

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Whether kernels run in Triton's interpreter, which cannot run inline assembly."""


def architecture() -> int:
    """The current GPU's compute capability. The interpreter counts as Hopper, which is 90."""
    if INTERPRETED.value:
        return 90
    return _architecture(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture(device: int) -> int:
    return triton.runtime.driver.active.get_current_target().arch


def num_sms() -> int:
    """The current GPU's number of SMs."""
    return _num_sms(triton.runtime.driver.active.get_current_device())


@functools.cache
def _num_sms(device: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device)["multiprocessor_count"]


def has_large_shared_memory() -> bool:
    """Whether a program may use over 200 KiB. Other GPUs may allow as little as 99 KiB."""
    return 90 <= architecture() < 120
