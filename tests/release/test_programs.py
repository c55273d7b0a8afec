"""The programs in the last release's docs still run, and do what their pages say."""

import functools
import json
import re
import shlex
import subprocess
import sys
import types
from importlib import metadata
from pathlib import Path

import pytest
import torch

import stepgraph

PROGRAMS = dict(
    re.findall(
        r"^## (.+?)\n\n```\w+\n(.*?)^```",
        Path(__file__).with_name("programs.md").read_text(),
        re.DOTALL | re.MULTILINE,
    )
)
GREEDY = stepgraph.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPTS = ["The tide went out at four, and the herons came down to the flats.", "On", "A notice"]


def tokens(llm, params=GREEDY, **options):
    return [x.outputs[0].token_ids for x in llm.generate(PROMPTS, params, **options)]


@pytest.fixture
def program(provide, tiny, tmp_path):
    """Runs a block as a script, with the names that its page takes for granted."""
    engines = []

    def run(title, replace=None, **names):
        source = PROGRAMS[title]
        for old, new in (replace or {}).items():
            assert old in source
            source = source.replace(old, new)
        provide(source)
        module = types.ModuleType("__main__")
        module.__file__ = str(tmp_path / "program.py")
        Path(module.__file__).write_text(source)
        given = {name: getattr(stepgraph, name) for name in stepgraph.__all__}
        given |= {"stepgraph": stepgraph, "torch": torch, "model": str(tiny)}
        vars(module).update(given | {"prompts": PROMPTS, "params": GREEDY} | names)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "__main__", module)  # Dynamo finds globals by this name
            exec(compile(source, module.__file__, "exec"), vars(module))
        engines.extend(x for x in vars(module).values() if isinstance(x, stepgraph.LLM))
        return module

    yield run
    for engine in engines:
        engine.close()


@pytest.fixture
def commands(provide, capsys):
    """Runs a block's `stepgraph` commands, and returns what each printed."""
    main = metadata.entry_points(group="console_scripts")["stepgraph"].load()

    def run(source):
        provide(source)
        printed = []
        for line in source.splitlines():
            assert main(shlex.split(line, comments=True)[1:]) == 0, capsys.readouterr().err
            printed.append(capsys.readouterr().out)
        return printed

    return run


def test_every_block_has_a_test():
    source = Path(__file__).read_text()
    assert len(PROGRAMS) == 24
    assert [title for title in PROGRAMS if f'"{title}"' not in source] == []


def test_first_programs(program, llm, capsys):
    params = stepgraph.SamplingParams(temperature=0)
    (expected,) = llm.generate("The capital of France is", params)
    assert program("README 1").result.outputs == expected.outputs
    script = program("examples/quickstart.py")
    assert capsys.readouterr().out.count("\n> ") >= len(script.answers) == 3


@pytest.mark.parametrize("title", ["README 2", "command-line 1"])
def test_batch_jobs(commands, title):
    commands(PROGRAMS[title])
    rows = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert sorted(row["index"] for row in rows) == [0, 1]
    for row in rows:
        assert {"version", "job", "checksum", "prompt"} <= row.keys()
        assert {"text", "token_ids", "finish_reason", "stop_reason"} <= row["outputs"][0].keys()


@pytest.mark.slow
def test_cache_commands(commands, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("STEPGRAPH_CACHE_DIR", str(tmp_path / "cache"))
    stepgraph.LLM(tiny, max_num_seqs=2).close()
    (listed,) = commands("stepgraph cache list")
    key = listed.splitlines()[1].split()[0]
    _, shown, _ = commands(PROGRAMS["compilation 1"].replace("KEY", key))
    assert json.loads(shown)["key"].startswith(key)
    assert key not in commands("stepgraph cache list")[0]


def test_an_eager_function(program, capsys):
    x = torch.full((2, 3), 1e5)
    assert torch.equal(program("extending 1").report_overflow(x), x)
    assert capsys.readouterr().out == "large activations\n"


def test_a_logits_processor(program, llm):
    first = tokens(llm)[0][0]
    params = stepgraph.SamplingParams(temperature=0, extra_args={"ban": first})
    assert first not in tokens(program("extending 2").llm, params)[0]


def test_a_platform(program, llm):
    reference, calls = stepgraph.Platform(), []

    def my_write_cache(key, value, cache, batch):
        calls.append(batch.owners)
        reference.write_cache(key, value, cache, batch)

    def my_attend(query, cache, batch, scoring):
        return reference.attend(query, cache, batch, scoring)

    changes = {"xpu": "cpu", '"mine"': '"released"'}
    script = program("extending 3", changes, my_write_cache=my_write_cache, my_attend=my_attend)
    assert tokens(script.llm) == tokens(llm)
    assert calls


def test_a_model_of_ones_own(program, capsys):
    program("examples/custom_model.py", {'"Olmo2ForCausalLM"': '"Released"', **RENAMED})
    assert "The same tokens as transformers: True" in capsys.readouterr().out


# Under its own name, the example's class would take over other tests' OLMo 2.
RENAMED = {"max_num_seqs=8)": 'max_num_seqs=8, hf_overrides={"architectures": ["Released"]})'}


def test_speech(program, capsys):
    script = program("media 1")
    params = stepgraph.SamplingParams(temperature=0, max_tokens=200)
    text = script.llm.generate(script.prompt, params)[0].outputs[0].text
    assert text and capsys.readouterr().out == f"{text}\n"


def test_images(program):
    images = {"a": "photo.jpg", "b": torch.zeros((40, 40, 3), dtype=torch.uint8)}
    metrics = {x.name: x for x in program("media 2", **images).llm.get_metrics()}
    assert metrics["stepgraph:e2e_request_latency_seconds"].count == 2


def test_embeddings(program):
    first = program("media 3").outputs[0].outputs
    assert first.embedding == first.data.tolist()
    assert sum(x * x for x in first.embedding) == pytest.approx(1, abs=1e-3)


def test_a_schema(program, llm):
    params = program("sampling 1").params
    assert llm.generate("Where?", params)[0].outputs[0].text.lstrip().startswith("{")


@pytest.mark.parametrize(
    ("title", "changes"),
    [("speculation 1", {}), ("speculation 2", {"% 1000": "% 500"})],  # our vocabulary is smaller
)
def test_speculation(program, llm, title, changes):
    in_float32 = functools.partial(stepgraph.LLM, dtype="float32")
    assert tokens(program(title, changes, LLM=in_float32).llm) == tokens(llm)


def test_lora(program):
    script = program("training 1")
    assert tokens(script.llm, lora_request=script.sql) != tokens(script.llm)


def test_sleep(program, tiny, llm):
    from transformers import AutoModelForCausalLM

    trainer = types.SimpleNamespace(model=AutoModelForCausalLM.from_pretrained(tiny))
    in_float32 = functools.partial(stepgraph.LLM, dtype="float32")
    assert tokens(program("training 2", trainer=trainer, LLM=in_float32).llm) == tokens(llm)


def test_a_kv_connector(program, tmp_path):
    script = program("training 4", {"/mnt/kv": str(tmp_path / "kv")})
    script.llm.generate(PROMPTS[0] * 3, GREEDY)
    assert list((tmp_path / "kv").rglob("*.kv"))


def test_the_arguments_for_torchrun(program):
    with pytest.raises(ValueError, match="needs torchrun"):
        program("parallelism 2")


@pytest.mark.slow
@pytest.mark.skipif(0 < torch.cuda.device_count() < 4, reason="needs four GPUs, or none")
def test_local_workers(program, llm):
    in_float32 = functools.partial(stepgraph.LLM, dtype="float32")
    script = program("parallelism 1", {"size=4": "size=2"}, LLM=in_float32)
    assert tokens(script.llm) == tokens(llm)


@pytest.mark.slow
def test_ray(program, tiny, monkeypatch, capsys):
    ray = pytest.importorskip("ray")
    local = {"num_cpus": 4, "num_gpus": 0, "_node_ip_address": "127.0.0.1"}
    small = {"include_dashboard": False, "object_store_memory": 2**27}
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr(ray, "init", functools.partial(ray.init, "local", **local, **small))
    monkeypatch.setattr(sys, "argv", ["ray_data.py", str(tiny)])
    try:
        rows = program("examples/ray_data.py").rows
        assert capsys.readouterr().out.count("The capital of") == 4
        results = program("parallelism 3", {"engines=8": "engines=1"}, dataset=rows).results
        assert [len(row["generated_token_ids"]) for row in results.take_all()] == [6] * 4
    finally:
        ray.shutdown()


@pytest.mark.slow
def test_trl(program, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "")  # so that what TRL sets is undone
        monkeypatch.delenv(name)
    small = {"max_steps": 1, "max_completion_length": 4, "vllm_gpu_memory_utilization": 0.02}
    quiet = {"report_to": [], "save_strategy": "no", "bf16": False}
    config = functools.partial(
        trl.GRPOConfig, tmp_path, use_cpu=not torch.cuda.is_available(), **small, **quiet
    )
    script = program(
        "training 3",
        GRPOTrainer=lambda *arguments: trl.GRPOTrainer(*arguments),
        GRPOConfig=config,
        reward=lambda completions, **_: [float(len(text)) for text in completions],
        dataset=Dataset.from_dict({"prompt": PROMPTS}),
    )
    assert script.trainer.train().global_step == 1
    script.trainer.vllm_generation.llm.close()


@pytest.mark.slow
def test_lm_eval(provide, tmp_path):
    pytest.importorskip("lm_eval")
    rows = [{"question": text, "choices": ["yes", "no"], "answer": 0} for text in PROMPTS]
    Path("task.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "task.jsonl"}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    Path("local.yaml").write_text(json.dumps(task))
    command = PROGRAMS["reference 1"].splitlines()[1].replace("hellaswag", "local.yaml")
    provide(command)
    arguments = [sys.executable, *shlex.split(command)[1:]]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert re.search(r"\|local *\|.*\|acc", result.stdout)
