import errno
import json
import os
import stat
import zipfile
from pathlib import Path

import pytest
import torch

from stepgraph import compilation_counter
from stepgraph.cli.main import main
from stepgraph.compile.cache import CompileCache
from stepgraph.compile.entries import Entries, factors_digest
from stepgraph.compile.folders import kernel_folder
from stepgraph.compile.kernel_cache import CheckedKernelCache
from stepgraph.compile.passes import PASSES
from tests.checkpoints import logprob_errors, save_checkpoint
from tests.engines import (
    DEVICE,
    finish,
    greedy,
    prompts_of,
    run,
    run_python,
    small_llm,
    start_python,
)

START = """
    import json, subprocess, sys
    programs, spawn = [], subprocess.Popen.__init__
    def spy(self, command, *more, **options):
        programs.append(" ".join(map(str, command)))
        spawn(self, command, *more, **options)
    subprocess.Popen.__init__ = spy

    from stepgraph import compilation_counter
    from tests.engines import complete, greedy, prompts_of, small_llm
    config = {"cache_dir": sys.argv[2]}
    llm = small_llm(sys.argv[1], compilation_config=config, skip_tokenizer_init=True)
    tokens = complete(llm, prompts_of(9), greedy()).token_ids
    from torch._dynamo.utils import counters
    builds = [x for x in programs if ".ptx" in x or ".cpp" in x or ".c " in x]
    traces = counters["stats"]["unique_graphs"]
    print(json.dumps([tokens, builds, traces, vars(compilation_counter)]))
"""


def cached_llm(model, folder, **arguments):
    return small_llm(model, compilation_config={"cache_dir": folder}, **arguments)


def cache_command(folder, capsys, *arguments):
    capsys.readouterr()
    assert main(["cache", *arguments, "--cache-dir", str(folder)]) == 0
    return capsys.readouterr().out


def contents_of(folder):
    """Each path's permissions, and its bytes if it is a file."""
    return {
        path: (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


def test_another_process_traces_and_builds_nothing(tiny, tmp_path):
    folder = tmp_path / "cache"
    with cached_llm(tiny, folder) as llm:
        expected = run(llm, prompts_of(9), greedy())[0].outputs[0].token_ids
    if DEVICE == "cuda":  # Triton does not store the kernels that this process had already loaded
        tokens, _, traces, counts = json.loads(run_python(START, tiny, folder)[0])
        assert (tokens, traces, counts["num_inductor_compiles"]) == (expected, 0, 0)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    ignored = {"TORCHINDUCTOR_COMPILE_THREADS": "3", "TORCHINDUCTOR_WORKER_START": "spawn"}
    tokens, builds, traces, counts = json.loads(run_python(START, tiny, folder, **ignored)[0])
    assert (tokens, builds, traces) == (expected, [], 0)
    assert (counts["num_inductor_compiles"], counts["num_compiled_artifacts_loaded"]) == (0, 3)

    fine_tune = save_checkpoint("qwen3", tmp_path / "fine-tune", seed=1)
    saved_otherwise = {"eos_token_id": 7, "use_cache": False}
    with (
        compilation_counter.expect(num_graphs_seen=0),
        cached_llm(fine_tune, folder, hf_overrides=saved_otherwise) as tuned,
    ):
        (output,) = run(tuned, prompts_of(9), greedy(logprobs=1))
    assert logprob_errors(fine_tune, output).max() < 1e-3


@pytest.mark.slow
def test_three_processes_fill_one_cache_at_once(tiny, llm, tmp_path):
    processes = [start_python(START, tiny, tmp_path) for _ in range(3)]
    results = [json.loads(finish(process)[0])[0] for process in processes]
    assert results == [run(llm, prompts_of(9), greedy())[0].outputs[0].token_ids] * 3
    assert len(list((tmp_path / "programs").iterdir())) == 1
    with compilation_counter.expect(num_graphs_seen=0):
        cached_llm(tiny, tmp_path).close()


@pytest.mark.usefixtures("without_inductor")
def test_an_entry_is_shown_and_rebuilt_when_damaged(one_layer, tmp_path, caplog, capsys):
    cached_llm(one_layer, tmp_path).close()
    (entry,) = (tmp_path / "programs").iterdir()
    assert entry.stem in cache_command(tmp_path, capsys, "list")
    shown = json.loads(cache_command(tmp_path, capsys, "show", entry.stem[:5]))
    assert shown["factors"]["dtype"] == "torch.float32"
    assert "model.norm.eps" in shown["reads"]

    damaged = bytearray(entry.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    entry.write_bytes(damaged)
    for traces in (1, 0):
        with compilation_counter.expect(num_graphs_seen=traces):
            cached_llm(one_layer, tmp_path).close()
    assert caplog.text.count("rebuilding the damaged") == 1
    assert list((tmp_path / "programs").iterdir()) == [entry]


@pytest.mark.usefixtures("without_inductor")
def test_clear_leaves_a_users_folder_as_it_was(one_layer, tmp_path, capsys):
    folder = tmp_path / "project"
    names = ["mine.txt", "kernels/mine.py", "kernels/old/0123456789abcdef.cu", "programs/main.c"]
    for name in names:
        (folder / name).parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "kernels/empty").mkdir()
    with zipfile.ZipFile(folder / f"programs/{'a' * 32}.zip", "w") as archive:
        archive.writestr("manifest.json", '{"version": 1}')
    before = contents_of(folder)

    cached_llm(one_layer, folder).close()
    with kernel_folder(folder / "kernels"):
        kernels = CheckedKernelCache("A" * 52)
    kernels.put(b"binary", "kernel.cubin")
    Path(kernels.put(b"text", "kernel.ptx")).write_bytes(b"damaged")
    (entry,) = CompileCache(folder).programs.infos()
    written = CompileCache(folder).programs.path(entry.key).read_bytes()
    (folder / f"programs/{'b' * 32}.zip").write_bytes(written[:200])

    assert "Removed 2" in cache_command(folder, capsys, "clear")
    assert contents_of(folder) == before


def test_a_cache_of_format_1_is_listed_and_cleared(tmp_path, capsys):
    key = "0123456789abcdef" * 2
    manifest = {"version": 1, "factors": {"dtype": "torch.float32"}, "summary": {}}
    (tmp_path / "programs").mkdir(mode=0o700)
    with zipfile.ZipFile(tmp_path / f"programs/{key}.zip", "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest, indent=1))
    (tmp_path / "kernels").mkdir(mode=0o700)
    (tmp_path / "kernels/key").mkdir()
    (tmp_path / "kernels/key/9a3a45d01531a20e.kernel.cubin").write_bytes(b"binary")
    assert json.loads(cache_command(tmp_path, capsys, "show", key))["factors"]
    assert "Removed 1" in cache_command(tmp_path, capsys, "clear")
    assert not list(tmp_path.iterdir())


class Keyed(Exception):
    pass


@pytest.fixture
def factors_of(one_layer, monkeypatch):
    def stop_with(cache, factors):
        raise Keyed(factors)

    def factors(**arguments):
        usual = {"compilation_config": 3, "load_format": "dummy", "skip_tokenizer_init": True}
        with pytest.raises(Keyed) as stop:
            small_llm(one_layer, **usual | arguments)
        return stop.value.args[0]

    monkeypatch.setattr(Entries, "candidates", stop_with)
    return factors


def test_every_setting_that_shapes_the_code_is_a_miss(factors_of, monkeypatch):
    configs = [
        {"mode": 2},
        {"splitting_ops": []},
        *({"pass_config": {name: not torch.cuda.is_available()}} for name in PASSES),
        {"compile_sizes": [4]},
        {"inductor_compile_config": {"epilogue_fusion": False}},
    ]
    settings = [
        {},
        {"dtype": "float16"},
        {"quantization": "fp8"},
        {"kv_cache_dtype": "fp8"},
        {"model_impl": "transformers"},
        {"block_size": 8},
        {"attention_backend": "flex"},
        {"platform": "torch" if torch.cuda.is_available() else "triton"},
        {"hf_overrides": {"attention_bias": True}},
        {"hf_overrides": {"num_key_value_heads": 4}},
        {"hf_overrides": {"architectures": ["LlamaForCausalLM"]}},
        *({"compilation_config": config} for config in configs),
    ]
    keys = [factors_digest(factors_of(**arguments)) for arguments in settings]
    torch_settings = [
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.device("cpu"),
    ]
    for setting in torch_settings:
        with setting:
            keys.append(factors_digest(factors_of()))
    for name in ("torch.__version__", "stepgraph.compile.factors._own_source"):
        monkeypatch.setattr(name, lambda: "another")
        keys.append(factors_digest(factors_of()))
    assert len(set(keys)) == len(keys)


@pytest.mark.usefixtures("without_inductor")
def test_every_config_field_that_shapes_the_code_is_a_miss(one_layer):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}
    overrides = [{}, {"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}, window | {"layer_types": None}]
    for fields in overrides:
        with compilation_counter.expect(num_graphs_seen=1):
            small_llm(one_layer, compilation_config=3, hf_overrides=fields).close()


@pytest.mark.usefixtures("without_inductor")
def test_other_settings_are_a_hit(one_layer):
    small_llm(one_layer, compilation_config=3).close()
    config = {"inductor_compile_config": {"compile_threads": 4, "verbose_progress": True}}
    others = {"seed": 4, "max_num_seqs": 3, "num_gpu_blocks_override": 50, "max_logprobs": 2}
    others |= {"max_model_len": 100, "max_num_batched_tokens": 500}
    with compilation_counter.expect(num_graphs_seen=0, num_models_seen=1):
        small_llm(one_layer, compilation_config=config, **others).close()


@pytest.mark.usefixtures("without_inductor")
def test_inductors_options_are_checked_however_they_were_set(one_layer, capsys):
    unfused = {"pass_config": dict.fromkeys(PASSES, False)}
    small_llm(one_layer, compilation_config=unfused).close()
    with (
        torch._inductor.config.patch(emulate_precision_casts=True),
        small_llm(one_layer, compilation_config=unfused) as llm,
    ):
        llm.explain()
    assert "differs in Inductor's options" in capsys.readouterr().out
    with compilation_counter.expect(num_graphs_seen=0):
        small_llm(one_layer, compilation_config=unfused).close()


def test_a_miss_names_its_cause(factors_of, tmp_path):
    base = factors_of()
    cache = CompileCache(tmp_path)
    assert cache.open()
    assert cache.programs.write(base, "0" * 16, {}, {})
    reason = cache.programs.why_missing(factors_of(block_size=8))
    assert reason == "the nearest entry differs in block_size"


@pytest.mark.usefixtures("without_inductor")
def test_an_option_that_holds_code_is_not_cached(one_layer, capsys):
    config = {"inductor_compile_config": {"post_grad_custom_post_pass": lambda graph: None}}
    with (
        compilation_counter.expect(num_compiled_artifacts_saved=0),
        small_llm(one_layer, compilation_config=config) as llm,
    ):
        llm.explain()
    assert "because Inductor's option post_grad_custom_post_pass" in capsys.readouterr().out


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("trouble", ["unwritable", "full", "shared"])
def test_a_cache_that_cannot_be_used_stops_no_run(
    one_layer, tmp_path, monkeypatch, caplog, trouble
):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = tmp_path / "cache"
    if trouble == "unwritable":  # permissions would not stop root
        folder.touch()
    elif trouble == "full":
        monkeypatch.setattr(zipfile.ZipFile, "writestr", no_space)
    else:
        (folder / "programs").mkdir(parents=True)
        (folder / "programs").chmod(0o777)
    with cached_llm(one_layer, folder) as llm:
        (output,) = run(llm, prompts_of(9), greedy(logprobs=1))
    assert logprob_errors(one_layer, output).max() < 1e-3
    assert "compile cache" in caplog.text
    assert not list(folder.glob("programs/*"))


def test_a_damaged_kernel_is_dropped(tmp_path, caplog):
    with kernel_folder(tmp_path):
        kernels = CheckedKernelCache("key")
    path = kernels.put(b"binary", "kernel.cubin")
    kernels.put_group("kernel.json", {"kernel.cubin": path})
    assert kernels.get_group("kernel.json") == {"kernel.cubin": path}
    Path(path).write_bytes(b"bina")
    assert kernels.get_group("kernel.json") is None
    assert "rebuilding damaged kernels" in caplog.text
