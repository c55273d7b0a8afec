"""A cold start compiles its Triton kernels all at once, without launching them."""

import json

import pytest

from tests.engines import greedy, prompts_of, run, run_python, small_llm, tokens_of

RECORD_COMPILATIONS = """
    import json, sys, threading
    import triton

    compiled = []

    def record(*, src, cache_hit, **_):
        if not cache_hit and src.fn.__module__.startswith("stepgraph."):
            compiled.append([src.name, threading.current_thread() is threading.main_thread()])

    triton.knobs.compilation.listener = record
"""


def test_kernels_compile_once_in_other_threads_and_into_our_cache(tmp_path):
    code = """
    import pathlib, torch
    from stepgraph.compile.folders import kernel_folder
    from stepgraph.compile.precompile import precompile_kernels
    from tests.kernels.cross_compile import AbsentGPU

    gpu = AbsentGPU(90)
    launchers = []
    gpu.launcher_cls = lambda src, metadata: launchers.append(src.name)
    triton.runtime.driver.set_active(gpu)
    from stepgraph.kernels.step.inputs import _apply_writes

    def run():  # a launch would fail, since there is no GPU
        table = torch.zeros(16, dtype=torch.int32)
        for block in (256, 512, 256, 3):  # the last is no power of two, and does not compile
            _apply_writes[(16,)](table, table, BLOCK=block)

    with kernel_folder(pathlib.Path(sys.argv[1])):
        precompile_kernels(run)
    print(json.dumps([compiled, launchers]))
    """
    output, _ = run_python(RECORD_COMPILATIONS + code, tmp_path, TRITON_INTERPRET=None)
    compiled, launchers = json.loads(output)
    assert compiled == [["_apply_writes", False]] * 2
    assert launchers == ["_apply_writes"] * 2
    assert len(list(tmp_path.glob("*/*.cubin"))) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v2"])
def test_a_cold_start_leaves_no_kernel_to_later_steps(checkpoint, tmp_path, name):
    code = """
    from tests.engines import greedy, prompts_of, run, small_llm, tokens_of

    llm = small_llm(sys.argv[1], compilation_config=3)
    at_start = compiled.copy()
    tokens = tokens_of(run(llm, prompts_of(3, 40, 100), greedy(logprobs=1)))
    print(json.dumps([at_start, compiled[len(at_start) :], tokens]))
    """
    folder = checkpoint(name)
    output, _ = run_python(RECORD_COMPILATIONS + code, folder, STEPGRAPH_CACHE_DIR=tmp_path)
    at_start, later, tokens = json.loads(output)
    assert {kernel for kernel, in_main_thread in at_start if in_main_thread} == {"_apply_writes"}
    assert later == []
    with small_llm(folder) as llm:
        assert tokens == tokens_of(run(llm, prompts_of(3, 40, 100), greedy()))
