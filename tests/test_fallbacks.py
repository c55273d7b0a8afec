"""Machines that lack something."""

import json

import pytest
import torch

from tests.engines import complete, greedy, run_python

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
