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

    for _ in range(2):  # the second dump replaces the first
        assert main(["inspect", *options, "-o", str(tmp_path)]) == 0
    listed = re.findall(r"\]\((.*?)\)", (tmp_path / "index.md").read_text())
    texts = {name: (tmp_path / name).read_text() for name in listed}
    assert "stepgraph.attention" in texts["graphs/0_traced.py"]
    assert {"pieces/2.py", "kernels/2.py"} <= texts.keys()
    assert "def call(" in texts["kernels/1.py"]
    assert any("def __transformed_code" in x for name, x in texts.items() if "depyf/" in name)


def test_a_dump_spares_what_is_not_a_dump(tiny, tmp_path):
    (tmp_path / "kernels").mkdir()
    with pytest.raises(ValueError, match="already holds kernels"):
        small_llm(tiny, compilation_config={"debug_dump_path": tmp_path})


def test_a_profile_names_the_hosts_phases(llm, tmp_path):
    with llm.profile(tmp_path / "trace.json"):
        run(llm, "The tide", greedy(3))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event.get("name") for event in events}
    assert {f"stepgraph: {x}" for x in ("schedule", "launch", "wait for outputs")} <= names
    assert DEVICE == "cpu" or "cudaGraphLaunch" in names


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
