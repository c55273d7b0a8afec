"""`--resume` finishes the job that wrote a file, and refuses any other without touching it."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from stepgraph.cli.main import main
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from tests.checkpoints import QUANTIZED_CHECKPOINTS
from tests.cli.conftest import by_index, write_rows
from tests.engines import ROOT

VERSION_1 = Path(__file__).parent / "version-1"
PROMPTS = [json.dumps({"prompt": f"boat {n}"}) + "\n" for n in range(5)]


class HalfDone:
    """Owns a job's model, input and output. Prompts 0 and 3 have results, and 1 was cut short."""

    def __init__(self, command, tiny, folder):
        self._command = command
        self.model = shutil.copytree(tiny, folder / "model")
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.input.write_text("".join(PROMPTS))
        assert self.resume()[0] == 0
        self.whole = by_index(self.output.read_text())
        lines = [json.dumps(self.whole[index]) for index in (3, 0, 1)]
        self.output.write_text("\n".join(lines)[:-20])

    def resume(self, *arguments):
        files = "-i", self.input, "-o", self.output
        return self._command(*files, "--resume", *arguments, model=self.model)

    def refusal(self, *arguments):
        before = self.output.read_bytes()
        status, _, errors = self.resume(*arguments)
        assert (status, self.output.read_bytes()) == (2, before)
        return errors

    def assert_finishes(self, *arguments):
        assert self.resume(*arguments)[0] == 0
        assert by_index(self.output.read_text()) == self.whole

    def edit(self, filename, **fields):
        path = self.model / filename
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def job(command, tiny, tmp_path):
    return HalfDone(command, tiny, tmp_path)


class Other(Qwen3):
    pass


def test_another_model_class_is_noticed(job, monkeypatch):
    monkeypatch.setattr(registry, "_architectures", registry._architectures.copy())
    assert "--model-class was not set" in job.refusal("--model-class", f"{__name__}:Other")


def test_another_option_is_named(job):
    def engine(**options):
        return ["--engine", json.dumps(options)]

    for arguments, message in [
        (["--dtype", "float16"], "engine.dtype was not set and is now float16"),
        (["--quantization", "fp8"], "engine.quantization"),
        (["--quantize-activations"], "engine.quantize_activations was false and is now true"),
        (["--max-model-len", 9], "engine.max_model_len"),
        (engine(seed=1), "engine.seed"),
        (engine(kv_cache_dtype="fp8"), "engine.kv_cache_dtype"),
        (engine(hf_overrides={"hidden_act": "relu"}), "engine.hf_overrides"),
        (engine(generation_config="vllm"), "engine.generation_config"),
        (engine(logprobs_mode="raw_logits"), "engine.logprobs_mode"),
        (engine(reasoning_config={"reasoning_end_str": "."}), "engine.reasoning_config"),
        (engine(skip_tokenizer_init=True), "engine.skip_tokenizer_init"),
        (["--max-tokens", 5], "sampling.max_tokens was 4 and is now 5"),
        (["--chat"], "--chat"),
        (["--format", "text"], "--format was jsonl and is now text"),
    ]:
        errors = job.refusal(*arguments)
        assert message in errors and ";" not in errors
    job.assert_finishes()


def test_a_job_begun_on_dummy_weights_does_not_go_on_with_real_ones(tiny, tmp_path, capfd):
    output = tmp_path / "out.jsonl"
    arguments = ["generate", str(tiny), "--enforce-eager", "--max-tokens", "2", "-o", str(output)]
    arguments += ["--engine", '{"max_num_seqs": 2, "num_gpu_blocks_override": 32}', "a"]
    assert main([*arguments, "--load-format", "dummy"]) == 0
    begun = output.read_bytes()
    assert main([*arguments, "b", "--resume"]) == 2
    assert "load_format was dummy and is now not set" in capfd.readouterr().err
    assert output.read_bytes() == begun


def test_one_changed_weight_behind_the_same_name_is_noticed(job):
    weights = load_file(job.model / "model.safetensors")
    weights["model.embed_tokens.weight"][300, 7] += 1
    save_file(weights, job.model / "new", metadata={"format": "pt"})
    (job.model / "new").replace(job.model / "model.safetensors")
    assert job.refusal().endswith(": the model's weights changed\n")


@pytest.mark.parametrize(
    ("filename", "fields", "message"),
    [
        ("config.json", {"hidden_act": "relu"}, "the model's config.json"),
        ("config.json", {"eos_token_id": 9}, "the model's config.json"),
        ("generation_config.json", {"top_k": 3}, "the model's generation_config.json"),
        ("tokenizer_config.json", {"eos_token": "<s>"}, "the tokenizer or chat template"),
    ],
    ids=range(4),
)
def test_another_config_behind_the_same_name_is_noticed(job, filename, fields, message):
    job.edit(filename, **fields)
    assert job.refusal().endswith(f": {message} changed\n")


def test_another_chat_template_is_noticed(job):
    (job.model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "chat template changed" in job.refusal()


def test_settings_that_do_not_affect_results_do_not_stop_a_resume(job):
    job.model = job.model.rename(job.model.with_name("moved"))
    job.edit("config.json", transformers_version="9.0.0", use_cache=False)
    job.input.write_bytes("\n".join(PROMPTS).encode("utf-16"))
    options = {
        "max_num_seqs": 3,
        "gpu_memory_utilization": 0.5,
        "tensor_parallel_size": 2,
        "speculative_config": {"method": "ngram"},
        "tokenizer": str(job.model),
        "seed": 0,
    }
    flags = "--enforce-eager", "--trust-remote-code", "--load-format", "safetensors"
    job.assert_finishes(*flags, "--format", "jsonl", "--engine", json.dumps(options))


def test_another_input_is_refused_before_any_prompt_runs(job):
    for lines, message in [
        (PROMPTS[:3], "the input is shorter than before. It has 3 prompts"),
        ([], "the input is shorter"),
        ([*PROMPTS[:3], PROMPTS[4]], "line 4 is not the prompt"),
    ]:
        job.input.write_text("".join(lines))
        assert message in job.refusal()


def test_a_file_that_ends_anywhere_is_resumed(job):
    first, second = (json.dumps(record) + "\n" for record in job.whole[:2])
    for text in (first[:5], first[:90], first[:-1], first, first + second[:1], first + second[:-2]):
        job.output.write_text(text)
        job.assert_finishes()


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_file_that_we_did_not_write_is_left_alone(job, end):
    for text in [
        "my notes",
        '{"version": 1, "name": "my settings"}',
        '{"version": 2, "job": 5, "name": "cut sh',
        '{"version": 1, "job": 5, "index": 0}',
        json.dumps(job.whole[0]) + '\n{"version": 2, "note": "mine',
        json.dumps(job.whole[0] | {"version": 3}),
    ]:
        job.output.write_text(text + end)
        assert "is not a result of this job" in job.refusal()


def test_without_resume_an_output_is_never_overwritten(command, tmp_path):
    output = tmp_path / "out.jsonl"
    command("a", "b", "-o", output)
    whole = output.read_bytes()
    for arguments, message in [
        (["a", "b"], "is not empty; pass --resume"),
        (["a", "--top-p", 9], "top_p must be"),
        (["a", "--engine", '{"max_len": 3}'], "unknown argument 'max_len'"),
    ]:
        status, _, errors = command(*arguments, "-o", output)
        assert (status, output.read_bytes()) == (2, whole)
        assert message in errors


def test_a_half_finished_file_of_version_1_is_resumed(command, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "tiny-qwen3")
    output = Path(shutil.copy(VERSION_1 / "results.jsonl", tmp_path))
    begun = output.read_bytes()
    arguments = ["--temperature", 0.8, "--dtype", "float32", "-i", VERSION_1 / "prompts.jsonl"]

    def resume(*more):
        return command(*arguments, "-o", output, "--resume", *more, model=model)

    assert "another model, seed, --chat or sampling" in resume("--top-k", 3)[2]
    assert "--format was jsonl and is now text" in resume("--format", "text")[2]
    assert output.read_bytes() == begun

    assert resume()[0] == 1  # one of its prompts had failed
    assert output.read_bytes().startswith(begun[: begun.rindex(b"\n") + 1])
    records = by_index(output.read_text())
    assert [record["version"] for record in records] == [1] * 4 + [2] * 4
    assert records[4:] == command(*arguments, model=model)[1][4:]

    finished = output.read_bytes()
    assert resume()[0] == 1
    assert "engine.dtype was float32" in resume("--dtype", "float16")[2]
    assert output.read_bytes() == finished


@pytest.mark.parametrize("begun_with", [[], ["--no-quantize-activations"]], ids=["W8A8", "W8A16"])
def test_a_job_goes_on_with_the_activations_that_it_began_with(tmp_path, capfd, begun_with):
    """A weight-only job records what those of releases without W8A8 did."""
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt_token_ids": [5, n]} for n in (6, 7)])
    output = tmp_path / "out.jsonl"
    arguments = ["generate", QUANTIZED_CHECKPOINTS / "ct-int8", "-i", prompts, "-o", output]
    arguments += ["--skip-tokenizer-init", "--enforce-eager", "--max-tokens", 2, "--logprobs", 1]
    arguments += ["--engine", '{"max_num_seqs": 1, "num_gpu_blocks_override": 8}']
    arguments = list(map(str, arguments))
    assert main([*arguments, *begun_with]) == 0
    whole = output.read_text()
    assert ("engine.quantize_activations" in whole) == (not begun_with)

    output.write_text(whole.splitlines(keepends=True)[0])
    other = "--quantize-activations" if begun_with else "--no-quantize-activations"
    assert main([*arguments, "--resume", other]) == 2
    assert "engine.quantize_activations was" in capfd.readouterr().err
    assert main([*arguments, "--resume"]) == 0
    assert output.read_text() == whole


def test_the_settings_of_version_2_stay_the_same(command):
    """If this fails, users' half-finished files will not resume: raise the format's version."""
    options = '{"skip_tokenizer_init": true, "hf_overrides": {"max_position_embeddings": 99}}'
    _, (record,), _ = command("a", "--engine", options, model=QUANTIZED_CHECKPOINTS / "awq")
    assert record["job"] == 1620610266


@pytest.mark.slow
def test_resuming_after_a_kill_loses_and_repeats_nothing(command, tiny, tmp_path):
    prompts, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    prompts.write_text("".join(f"boat {n % 7}\n" for n in range(300)))
    options = ["--dtype", "float32", "--engine", '{"max_num_seqs": 2, "compilation_config": 0}']
    arguments = ["generate", tiny, *options, "--max-tokens", "4", "-o", output]
    job = subprocess.Popen(
        [sys.executable, "-m", "stepgraph", *arguments], stdin=subprocess.PIPE, cwd=ROOT
    )
    job.stdin.write(prompts.read_bytes()[:1000])
    job.stdin.flush()
    while job.poll() is None and not (output.exists() and output.stat().st_size > 3000):
        time.sleep(0.01)
    job.kill()
    job.communicate()
    output.write_bytes(output.read_bytes()[:-20])
    assert command(*options, "-i", prompts, "-o", output, "--resume")[0] == 0
    assert by_index(output.read_text()) == command(*options, "-i", prompts)[1]


def test_a_new_job_checks_the_model_before_it_reads_the_weights(tmp_path, capfd):
    (tmp_path / "config.json").write_text('{"architectures": ["UnheardOfModel"]}')
    assert main(["generate", str(tmp_path), "boat"]) == 2
    assert "'UnheardOfModel' is not supported" in capfd.readouterr().err
