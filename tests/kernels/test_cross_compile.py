"""Every GPU that the docs claim can load the kernels."""

import json
import re

import pytest

from tests.engines import ROOT, run_python

# Shared memory for one thread block, by compute capability, from the CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}
TENSOR_MEMORY_COLUMNS = 512


@pytest.fixture
def cross_compile(pytestconfig, tmp_path):
    """Triton's cache is keyed by the source, so it is kept between runs where pytest has one."""
    cache = getattr(pytestconfig, "cache", None)

    def call(function, *arguments):
        # Triton 3.6 would give one function the other's kernels, which stop before machine code.
        folder = cache.mkdir(f"triton-{function}") if cache else tmp_path
        environment = {
            "TRITON_INTERPRET": None,
            "CUDA_VISIBLE_DEVICES": "",
            "TRITON_CACHE_DIR": folder,
        }
        code = f"import sys, tests.kernels.cross_compile as it; it.{function}(*sys.argv[1:])"
        return json.loads(run_python(code, *arguments, **environment)[0])

    return call


def too_large(needs, capability):
    assert needs
    shared = SHARED_KIB[capability] * 1024
    return [x for x in needs if x["shared"] > shared or x["tensor_columns"] > TENSOR_MEMORY_COLUMNS]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100, 121])  # one for each of Triton's code paths
def test_every_kernel_compiles(cross_compile, tiny, capability):
    needs = cross_compile("every_kernel", tiny, capability)
    source = "".join(x.read_text() for x in (ROOT / "stepgraph/kernels").rglob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[\(.*\)\]\(", source, re.MULTILINE))
    if capability != 90:
        launched -= {"_hopper_prefill_attention", "_hopper_mla_decode", "_hopper_gemm"}
    assert {x["kernel"] for x in needs} == launched
    assert too_large(needs, capability) == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_published_shapes_fit_in_shared_memory(cross_compile, capability):
    needs = cross_compile("real_shapes", capability)
    assert too_large(needs, capability) == []
    sm_bytes = (SHARED_KIB[capability] + 1) * 1024  # each program has 1 KiB reserved
    assert [x for x in needs if x["programs_per_sm"] * (x["shared"] + 1024) > sm_bytes] == []


@pytest.mark.slow
def test_deepseek_fits_on_a_b200(cross_compile):
    assert too_large(cross_compile("real_shapes", 100, "DeepSeek-V3"), 100) == []
