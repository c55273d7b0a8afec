"""Machines that lack something."""

import json
import sysconfig

import pytest
import torch

from tests.engines import complete, greedy, run_python, small_llm

GENERATE = """
    from stepgraph import LLM, SamplingParams
    llm = LLM(sys.argv[1], dtype="float32", **json.loads(sys.argv[2]))
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=5)
    print(llm.generate({"prompt_token_ids": [5, 6]}, params)[0].outputs[0].token_ids)
"""
WITHOUT_TRITON = """
    import json, sys
    sys.modules["triton"] = None
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU build of torch is the case")
def test_without_triton_or_a_compiler_it_runs_uncompiled_and_says_so(tiny, llm):
    arguments = json.dumps({"skip_tokenizer_init": True})
    output, errors = run_python(WITHOUT_TRITON + GENERATE, tiny, arguments, CXX="no-such-compiler")
    assert json.loads(output) == complete(llm, {"prompt_token_ids": [5, 6]}, greedy(5)).token_ids
    assert "running uncompiled: there is no C++ compiler" in errors


@pytest.fixture
def without_python_headers(monkeypatch, tmp_path):
    get_path = sysconfig.get_path

    def without_include(name, *arguments, **options):
        return str(tmp_path) if name == "include" else get_path(name, *arguments, **options)

    monkeypatch.setattr(sysconfig, "get_path", without_include)
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a CPU is the case")
def test_without_python_headers_a_cpu_runs_uncompiled(tiny, llm, without_python_headers, caplog):
    prompt = {"prompt_token_ids": [5, 6]}
    with small_llm(tiny, compilation_config=None) as uncompiled:
        tokens = complete(uncompiled, prompt, greedy(5)).token_ids
    assert tokens == complete(llm, prompt, greedy(5)).token_ids
    assert "running uncompiled: there is no Python.h" in caplog.text
    with pytest.raises(ValueError, match=r"cannot work: there is no Python\.h"):
        small_llm(tiny, compilation_config=3)


def test_a_gpu_without_tools_says_what_to_install(
    tiny, without_python_headers, monkeypatch, tmp_path
):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    monkeypatch.setattr("stepgraph.runtime.planning.plan.find_platform", lambda name: None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ValueError, match=r"apt install gcc.*apt install python3\.\d+-dev"):
        small_llm(tiny, compilation_config={"cache_dir": str(tmp_path)})
