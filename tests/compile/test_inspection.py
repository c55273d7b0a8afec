import json
import re

import pytest

from stepgraph.cli.main import main
from tests.engines import DEVICE, greedy, run, run_python, small_llm

SMALL = '{"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 64}'


def test_explain_and_then_inspect_on_the_warm_cache(tiny, tmp_path, capsys):
    options = [str(tiny), "--dtype", "float32", "--engine", SMALL]
    assert main(["explain", *options]) == 0
    explained = " ".join(capsys.readouterr().out.split())
    for part in (
        "dtype float32 (asked for)",
        "mode PIECEWISE (the default)",
        "cudagraph_mode FULL (" if DEVICE == "cuda" else "cudagraph_mode NONE (CUDA graphs need",
        "pieces 4, of which 3 distinct",
        "KV cache",
        "Start-up",
    ):
        assert part in explained

    assert main(["inspect", *options, "-o", str(tmp_path)]) == 0
    listed = re.findall(r"\]\((.*?)\)", (tmp_path / "index.md").read_text())
    texts = {name: (tmp_path / name).read_text() for name in listed}
    assert "stepgraph.attention" in texts["graphs/0_traced.py"]
    assert "pieces/2.py" in texts
    assert DEVICE == "cuda" or "def call(" in texts["kernels/1.py"]
    assert any("def __transformed_code" in x for name, x in texts.items() if "depyf/" in name)


def dump(model, folder):
    small_llm(model, compilation_config={"debug_dump_path": folder}).close()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_dump_spares_what_is_not_a_dump(tiny, tmp_path):
    (tmp_path / "kernels").mkdir()
    with pytest.raises(ValueError, match="already holds kernels"):
        dump(tiny, tmp_path)


@pytest.mark.usefixtures("without_inductor")
def test_a_dump_replaces_only_what_a_dump_wrote(one_layer, tmp_path):
    folder = tmp_path / "dump"
    dump(one_layer, folder)
    written = len(files_in(folder))
    mine = [folder / "graphs/notes.txt", folder / "depyf/poetry.lock"]
    for path in mine:
        path.write_text("mine")
    dump(one_layer, folder)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert len(files_in(folder)) == written + len(mine)

    (folder / "pieces/0.py").write_text("# with my comments")
    before = files_in(folder)
    with pytest.raises(ValueError, match=r"already holds pieces/0\.py"):
        dump(one_layer, folder)
    assert files_in(folder) == before


@pytest.mark.usefixtures("without_inductor")
def test_a_dump_without_a_listing_is_known_by_its_index(one_layer, tmp_path):
    (tmp_path / "pieces").mkdir()
    (tmp_path / "pieces/7.py").write_text("old")
    (tmp_path / "pieces/notes.txt").write_text("mine")
    index = "# How stepgraph compiled this model\n\n| [pieces/7.py](pieces/7.py) | piece 7 |\n"
    (tmp_path / "index.md").write_text(index)
    dump(one_layer, tmp_path)
    assert not (tmp_path / "pieces/7.py").exists()
    assert (tmp_path / "pieces/notes.txt").read_text() == "mine"


def profiled_names(llm, path):
    with llm.profile(path):
        run(llm, "The tide", greedy(3))
    return {event.get("name") for event in json.loads(path.read_text())["traceEvents"]}


def test_a_profile_names_the_hosts_phases(llm, tmp_path):
    names = profiled_names(llm, tmp_path / "trace.json")
    assert {f"stepgraph: {x}" for x in ("schedule", "launch", "wait for outputs")} <= names


@pytest.mark.gpu
def test_a_profile_shows_graph_launches(llm, tmp_path):
    assert "cudaGraphLaunch" in profiled_names(llm, tmp_path / "trace.json")


def test_importing_and_help_do_not_import_torch():
    code = """
        import contextlib, sys, stepgraph
        from stepgraph.cli.main import main
        main(["cache", "list"])
        with contextlib.suppress(SystemExit):
            main(["--help"])
        assert "torch" not in sys.modules
    """
    assert "generate" in run_python(code)[0]


def test_every_public_name_imports():
    import stepgraph

    assert all(getattr(stepgraph, name) is not None for name in stepgraph.__all__)
