import json
import re

import pytest

from tests.engines import ROOT, run_python

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 run what sm_80 does, with less


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles(tiny, tmp_path, capability):
    code = "import sys, tests.kernels.cross_compile as it; it.main(*sys.argv[1:])"
    hidden = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": tmp_path}
    shared_memory = json.loads(run_python(code, tiny, capability, **hidden)[0])
    source = "".join(x.read_text() for x in (ROOT / "stepgraph/kernels/triton").glob("*.py"))
    assert set(shared_memory) == set(re.findall(r"^ +(_\w+)\[\(.*\)\]\(", source, re.MULTILINE))
    assert max(shared_memory.values()) <= SHARED_MEMORY[capability]
