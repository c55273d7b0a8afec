"""docs/moving-from-vllm.md agrees with the code, and the examples that it leads to run."""

import importlib
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch

import stepgraph
from stepgraph.config import vllm_arguments
from tests.engines import small_llm

DOCS = Path(__file__).parents[1] / "docs"


def section(title, page="moving-from-vllm.md"):
    text = (DOCS / page).read_text()
    return re.search(rf"^#+ {title}\n(.*?)(?=^##|\Z)", text, re.DOTALL | re.MULTILINE)[1]


def names_in(text):
    return re.findall(r"`([\w.]+)`", text)


def rows(title):
    """Each name in the first column of the section's table, with the cell beside it."""
    cells = re.findall(r"^\| (`.*?) \| (.*) \|$", section(title), re.MULTILINE)
    return {name: second for first, second in cells for name in names_in(first)}


def examples(title, page):
    return re.findall(r"^```python\n(.*?)^```", section(title, page), re.DOTALL | re.MULTILINE)


def test_import_paths():
    paths = rows("Import paths")
    assert "engine.arg_utils" in paths
    for path, names in paths.items():
        module = importlib.import_module(f"stepgraph.{path}")
        for name in names_in(names):
            assert name in module.__all__, path
            value = getattr(module, name)
            assert getattr(stepgraph, name, value) is value


def test_arguments_that_have_no_effect():
    listed = section("Arguments that have no effect").strip().split("\n\n")[-1]
    assert names_in(listed) == sorted(vllm_arguments.NO_EFFECT)
    for title, table in (
        ("Values that have no effect", vllm_arguments.VALUES_WITHOUT_EFFECT),
        ("Keys that have no effect", vllm_arguments.KEYS_WITHOUT_EFFECT),
    ):
        documented = {name: names_in(cell) for name, cell in rows(title).items()}
        assert documented == {name: words.split() for name, words in table.items()}


def test_arguments_that_are_refused():
    reasons = {name: x.reason for name, x in vllm_arguments.UNSUPPORTED.items()}
    assert rows("Arguments that are refused") == reasons


def test_arguments_under_another_name():
    documented = rows("Arguments under another name")
    others = vllm_arguments.NO_EFFECT | vllm_arguments.UNSUPPORTED
    assert documented.keys() == vllm_arguments.TYPES.keys() - others.keys()
    for name, alias in vllm_arguments.ALIASES.items():
        assert names_in(documented[name]) == [alias.config, alias.key]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("title", "page", "printed"),
    [
        ("Moving from vLLM", "moving-from-vllm.md", "swap_space .*has no effect"),
        ("`LLMEngine`", "reference.md", "(?s)first .* True\n$"),
        ("The async engine", "async.md", r"\S"),
        ("Beam search", "sampling.md", r"(?s)(-\d+\.\d+ .*The tide.*){4}"),
    ],
)
def test_an_example_runs(title, page, printed, tiny, llm, capsys):
    (source,) = examples(title, page)
    source = source.replace("max_model_len=2048", "enforce_eager=True")
    source = source.replace("EngineArgs(model)", "EngineArgs(model, enforce_eager=True)")
    exec(source, names := {"model": str(tiny), "llm": llm})
    assert re.search(printed, capsys.readouterr().out)
    names.clear()


def test_the_example_of_flags(tiny):
    (source,) = examples("`EngineArgs`", "reference.md")
    exec(source.replace('"2k"', '"0.1k"'), names := {"model": str(tiny)})
    with names["llm"] as llm:
        assert llm.max_model_len == 100


def test_the_example_of_a_worker_extension(tiny, tmp_path, monkeypatch):
    functions, extension = examples("Worker extensions", "extending.md")
    definition, use = extension.split("\n\n\n")
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/receiver.py").write_text(f"import safetensors.torch\n{definition}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    weight = safetensors.torch.load_file(tiny / "model.safetensors")["model.norm.weight"] * 2
    safetensors.torch.save_file({"model.norm.weight": weight}, "step-100.safetensors")

    source = use.replace("stepgraph.LLM", "small_llm") + functions
    exec(source, names := {"model": tiny, "small_llm": small_llm})
    with names["llm"] as llm:
        (received,) = llm.apply_model(lambda model: model.norm.weight.cpu())
    assert torch.equal(received, weight.to(received.dtype))
