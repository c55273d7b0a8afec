"""A cold start compiles its Triton kernels all at once, without launching them."""

import functools
import json
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stepgraph.compile.fork_server import ForkServer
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


PRECOMPILE = """
    import pathlib, torch
    from stepgraph.compile.folders import kernel_folder
    from stepgraph.compile.fork_server import ForkServer
    from stepgraph.compile.precompile import precompile_kernels
    from tests.kernels import cross_compile

    gpu = cross_compile.AbsentGPU(90)
    launchers = []
    gpu.launcher_cls = lambda src, metadata: launchers.append(src.name)
    triton.runtime.driver.set_active(gpu)
    from stepgraph.kernels.step.inputs import _apply_writes

    def run():  # a launch would fail, since there is no GPU
        table = torch.zeros(16, dtype=torch.int32)
        for block in (256, 512, 256, 3):  # the last is no power of two, and does not compile
            _apply_writes[(16,)](table, table, BLOCK=block)

    with kernel_folder(pathlib.Path(sys.argv[1])), ForkServer(sys.argv[2]) as server:
        precompile_kernels(run, server)
    print(json.dumps([compiled, launchers]))
"""


@pytest.mark.parametrize(
    ("prepare", "compiled_here"),
    [
        ("stepgraph.compile.precompile:prepare_server", []),
        ("sys:exit", [["_apply_writes", False]] * 2),
    ],
    ids=["in other processes", "in threads if the server has died"],
)
def test_kernels_compile_once_and_into_our_cache(tmp_path, prepare, compiled_here):
    output, _ = run_python(
        RECORD_COMPILATIONS + PRECOMPILE, tmp_path, prepare, TRITON_INTERPRET=None
    )
    compiled, launchers = json.loads(output)
    assert compiled == compiled_here
    assert launchers == ["_apply_writes"] * 2
    assert len(list(tmp_path.glob("*/*.cubin"))) == 2


@pytest.mark.slow
def test_a_kernels_key_does_not_depend_on_the_kernels_before_it(tmp_path):
    code = """
    import gc, json, pathlib, sys
    from triton.runtime import JITFunction
    from stepgraph.compile.folders import kernel_folder
    import stepgraph.kernels.triton_platform

    kernels = {repr(x): x for x in gc.get_objects() if type(x) is JITFunction}
    names = sorted((x for x in kernels if "stepgraph" in x), reverse=sys.argv[2] == "backwards")
    with kernel_folder(pathlib.Path(sys.argv[1])):
        print(json.dumps({name: kernels[name].cache_key for name in names}))
    """
    first, second = [
        json.loads(run_python(code, tmp_path, order, TRITON_INTERPRET=None)[0])
        for order in ("forwards", "backwards")
    ]
    assert len(first) > 50
    assert first == second


@pytest.mark.slow
def test_a_kernels_key_covers_the_constants_of_its_callees_callees(tmp_path):
    code = """
    import pathlib, sys
    import triton.language as tl
    from stepgraph.compile.folders import kernel_folder
    from stepgraph.kernels.linear import gemm, quantize

    quantize._MIN_SCALE = tl.constexpr(float(sys.argv[2]))
    with kernel_folder(pathlib.Path(sys.argv[1])):
        print(gemm._gemm.cache_key)
    """
    first, second = [run_python(code, tmp_path, x, TRITON_INTERPRET=None)[0] for x in (1e-9, 1e-8)]
    assert first != second


def test_a_fork_server_runs_jobs_at_once_and_leaves_no_process():
    def job(function, *arguments):
        return pickle.dumps(functools.partial(function, *arguments))

    with ThreadPoolExecutor() as threads:
        with ForkServer("os:getpid") as server:
            server.start()
            process = psutil.Process(server._process.pid)
            endless = threads.submit(server.run, job(time.sleep, 600))
            assert server.run(job(int, "1"))
            assert not server.run(job(int, "one"))
            assert not server.run(job(os._exit, 1))
        assert endless.result(10) is False
    assert not process.is_running()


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
    assert (at_start, later) == ([], [])  # other processes compiled them all
    with small_llm(folder) as llm:
        assert tokens == tokens_of(run(llm, prompts_of(3, 40, 100), greedy()))
