"""The package works away from its checkout. Its dependencies come from this environment."""

import shutil
import subprocess
import sys

import pytest

from tests.engines import ROOT, complete, greedy, run_python

GENERATE = """
    import os, sys
    os.chdir(sys.argv[1])
    import stepgraph
    assert stepgraph.__file__.startswith(sys.argv[1]), stepgraph.__file__
    llm = stepgraph.LLM(sys.argv[2], dtype="float32", enforce_eager=True, skip_tokenizer_init=True)
    params = stepgraph.SamplingParams(temperature=0, ignore_eos=True, max_tokens=5)
    print(llm.generate({"prompt_token_ids": [5, 6]}, params)[0].outputs[0].token_ids)
"""


def call(*command, **options):
    subprocess.run(command, check=True, capture_output=True, **options)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_generates(tiny, llm, tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "stepgraph", project / "stepgraph")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            call("git", *command, cwd=project)
        requirement = f"git+{project.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    expected = complete(llm, {"prompt_token_ids": [5, 6]}, greedy(5)).token_ids
    assert run_python(GENERATE, site, tiny, PYTHONPATH=site)[0].strip() == str(expected)
