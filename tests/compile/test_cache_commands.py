"""`stepgraph cache list`, `diff`, `inspect` and `prune`."""

import os
import time

import pytest
import torch

from stepgraph import compilation_counter
from stepgraph.cli.main import main
from stepgraph.compile.cache import CompileCache
from stepgraph.compile.folders import kernel_folder
from stepgraph.compile.kernel_cache import CheckedKernelCache
from stepgraph.compile.passes import PASSES
from tests.compile.test_cache import cache_command, cached_llm
from tests.engines import small_llm

DAY = 86400


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


@pytest.mark.usefixtures("without_inductor")
def test_the_list_has_the_model_and_its_last_use(one_layer, tmp_path, capsys):
    cached_llm(one_layer, tmp_path).close()
    (entry,) = CompileCache(tmp_path).programs.paths()
    os.utime(entry, (10**9 + DAY / 2,) * 2)
    row = cache_command(tmp_path, capsys, "list").splitlines()[1]
    assert row.split()[:2] == [entry.stem, str(one_layer)]
    assert row.count("2001-09-") == 1
    assert cache_command(tmp_path, capsys, "list").splitlines()[1] == row  # listing is no use

    cached_llm(one_layer, tmp_path).close()
    assert "2001-09-" not in cache_command(tmp_path, capsys, "list")


@pytest.mark.usefixtures("without_inductor")
def test_a_diff_has_the_values(one_layer, tmp_path, capsys):
    config = {"cache_dir": tmp_path, "pass_config": dict.fromkeys(PASSES, False)}
    small_llm(one_layer, compilation_config=config, hf_overrides={"rms_norm_eps": 0.5}).close()
    with torch._inductor.config.patch(epilogue_fusion=False):
        changes = {"block_size": 8, "hf_overrides": {"rms_norm_eps": 0.25}}
        small_llm(one_layer, compilation_config=config, **changes).close()
    second, first = (entry.key for entry in CompileCache(tmp_path).programs.infos())
    lines = [x.strip() for x in cache_command(tmp_path, capsys, "diff", first, second).splitlines()]
    assert {
        "block_size: 16 -> 8",
        "epilogue_fusion: True -> False",
        "model.layers.*.input_layernorm.eps: 0.5 -> 0.25",
    } <= set(lines)
    assert len(lines) < 20
    assert "differ in nothing" in cache_command(tmp_path, capsys, "diff", first, first)


@pytest.mark.usefixtures("without_inductor")
def test_an_entry_is_inspected_without_compiling(one_layer, tmp_path, capsys):
    cached_llm(one_layer, tmp_path / "cache").close()
    with compilation_counter.expect(num_graphs_seen=0):
        cache_command(tmp_path / "cache", capsys, "inspect", "", "-o", str(tmp_path / "dump"))
    page = (tmp_path / "dump/index.md").read_text()
    assert "llama.py:" in page
    assert "stepgraph.attention" not in (tmp_path / "dump/pieces/1.py").read_text()
    assert "need a trace" in page


def test_pruning_takes_the_least_recently_used_and_spares_other_files(tmp_path, capsys):
    cache = CompileCache(tmp_path)
    assert cache.open()
    mine = tmp_path / "programs/mine.zip"
    mine.write_bytes(bytes(10**5))
    age(mine, 99)
    for entries, days in ((cache.programs, 40), (cache.tokenizers, 20), (cache.programs, 1)):
        entries.write({"days": days}, "0" * 16, {}, {"data": bytes(10**4)})
        age(entries.path(*entries.candidates({"days": days})), days)
    with kernel_folder(cache.kernels):
        kernels = {name: CheckedKernelCache(name * 52) for name in "AB"}
    for name, kernel in kernels.items():
        kernel.put(bytes(10**4), "kernel.cubin")
        age(cache.kernels / (name * 52), 50)
    assert kernels["B"].get_file("kernel.cubin")

    def left():
        days = [x.factors["days"] for x in cache.programs.infos() + cache.tokenizers.infos()]
        return days, [path.name[0] for path in cache.kernels.iterdir()]

    assert "Removed 2" in cache_command(tmp_path, capsys, "prune", "--older-than", "30d")
    assert left() == ([1, 20], ["B"])
    cache_command(tmp_path, capsys, "prune", "--max-size", "25kB")
    assert left() == ([1], ["B"])
    assert mine.exists()


def test_pruning_needs_a_limit_with_a_unit(tmp_path, capsys):
    assert main(["cache", "prune", "--cache-dir", str(tmp_path)]) == 2
    with pytest.raises(SystemExit):
        main(["cache", "prune", "--max-size", "2", "--cache-dir", str(tmp_path)])
    errors = capsys.readouterr().err
    assert "needs --older-than or --max-size" in errors
    assert "not a number with one of b, k" in errors


def test_a_cache_that_this_user_cannot_read_is_not_used(tmp_path, monkeypatch, caplog):
    def refuse(folder):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "scandir", refuse)  # no permission stops root, who may run the tests
    assert not CompileCache(tmp_path).open()
    assert f"may not read {tmp_path}" in caplog.text
