"""`stepgraph bench latency` and `stepgraph bench throughput`."""

import contextlib
import json
import statistics

import pytest

from stepgraph.benchmarks.floor import decode_step_bytes
from stepgraph.cli import bench
from stepgraph.cli.main import main
from tests.checkpoints import TEXT
from tests.engines import metric
from tests.runtime.lora.adapters import KINDS, save_adapter

pytestmark = pytest.mark.usefixtures("small_probe")


@pytest.fixture
def command(llm, tiny, tmp_path, monkeypatch, capsys):
    """Runs it on the shared engine. Returns its saved results, or the text of its refusal."""

    def load(config):
        run.config = config
        return contextlib.nullcontext(llm)

    def run(line, *more):
        path = tmp_path / "results.json"
        kind, *flags = line.split()
        own = ["--model", str(tiny), "--output-json", str(path)]
        try:
            status = main(["bench", kind, *own, *flags, *map(str, more)])
        except SystemExit as error:
            status = error.code
        return capsys.readouterr().err if status else json.loads(path.read_text())

    monkeypatch.setattr(bench, "load", load)
    monkeypatch.setattr(llm, "warmup", lambda: None)  # other tests count its graphs
    return run


def test_latency(command, llm, tmp_path):
    before = metric(llm, "generation_tokens")
    results = command(
        "latency --input-len 20 --output-len 2 --batch-size 3 --n 2 --num-iters-warmup 1 "
        "--num-iters 3 --disable-detokenize"
    )
    assert metric(llm, "generation_tokens") - before == (1 + 3) * 3 * 2 * 2
    assert len(results["latencies"]) == 3
    assert results["percentiles"]["50"] == statistics.median(results["latencies"])
    assert results["avg_latency"] == pytest.approx(statistics.mean(results["latencies"]))
    weights, token_bytes, _ = decode_step_bytes(llm, 1, 1)
    assert results["floor_bytes"] == 2 * weights + 3 * (20 + 2) * token_bytes
    assert command.config.enable_prefix_caching is False


def test_every_argument_of_llm_has_a_flag(command):
    command(
        "latency --output-len 1 --num-iters-warmup 0 --num-iters 1 --enable-prefix-caching "
        "--no-enable-chunked-prefill --gpu-memory-utilization 0.5 --seed 3 -q fp8 -tp 1",
        *("-cc", '{"pass_config": {"fuse_norms": false}}', "--engine", '{"block_size": 32}'),
    )
    config = command.config
    assert config.enable_prefix_caching and not config.enable_chunked_prefill
    assert (config.gpu_memory_utilization, config.seed, config.block_size) == (0.5, 3, 32)
    assert config.quantization == "fp8"
    assert config.compilation_config.pass_config == {"fuse_norms": False}


def test_throughput_of_random_prompts(command):
    results = command("throughput --num-prompts 5 --num-warmups 5 --input-len 40 --output-len 3")
    assert (results["num_requests"], results["total_num_tokens"]) == (5, 5 * 43)
    assert results["tokens_per_second"] == 5 * 43 / results["elapsed_time"]
    assert results["num_cached_tokens"] == 0  # although the warm-up had the same lengths

    results = command(
        "throughput --num-prompts 4 --random-input-len 10 --random-output-len 2 --prefix-len 32",
        *("--random-range-ratio", '{"input": 0.5, "output": 0}'),
    )
    assert 4 * 37 <= results["num_prompt_tokens"] <= 4 * 47
    assert (results["num_output_tokens"], results["num_cached_tokens"]) == (4 * 2, 3 * 32)


def test_throughput_of_repeated_prefixes(command):
    sizes = {"prefix-len": 32, "suffix-len": 4, "num-prefixes": 2, "output-len": 1}
    flags = [f"--prefix-repetition-{name}={size}" for name, size in sizes.items()]
    results = command("throughput --dataset-name prefix_repetition --num-prompts 5", *flags)
    assert (results["num_prompt_tokens"], results["num_cached_tokens"]) == (5 * 36, 3 * 32)


def test_throughput_of_sharegpt(command, llm, tmp_path):
    prompt, answer = TEXT[:150], TEXT[:30]
    chats = [[prompt, answer], ["a", answer], [prompt]]  # only the first is usable
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": [{"value": x} for x in y]} for y in chats]))
    prompt_len, answer_len = (len(llm.get_tokenizer().encode(x)) for x in (prompt, answer))
    assert prompt_len > 16  # a whole block, which a repeat could find

    results = command("throughput --num-prompts 3 --dataset-path", path)
    assert results["total_num_tokens"] == 3 * (prompt_len + answer_len)
    assert results["num_cached_tokens"] == 0
    results = command("throughput --num-prompts 3 --no-oversample --output-len 2 --dataset", path)
    assert results["total_num_tokens"] == prompt_len + 2

    path.write_text('[{"messages": []}]')
    assert "entry 0 of" in command("throughput --dataset-path", path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("latency --use-beam-search", "--use-beam-search is not supported"),
        ("latency --num-iters 0", "--num-iters: must be at least 1"),
        ("latency --input-len 200", "328 tokens, and max_model_len is 256"),
        ("latency --swap-size 4", "unrecognized arguments: --swap-size"),
        ("latency --max-num-seq 4", "unrecognized arguments: --max-num-seq"),
        ("latency --profile missing/trace.json", "cannot write missing/trace.json"),
        ("latency --lora-path x --no-enable-lora", "enable_lora is turned off"),
        ("throughput --async-engine", "--async-engine is not supported"),
        ("throughput --hf-split train", "--hf-split is not supported"),
        ("throughput --backend hf", "--backend: invalid choice"),
        ("throughput --dataset-name sonnet", "--dataset-name: invalid choice"),
        ("throughput --dataset-name sharegpt", "needs --dataset-path"),
        (
            "throughput --dataset-path x --input-len 8",
            "--input-len has no meaning for the sharegpt",
        ),
        ("throughput --random-range-ratio 1", "below 1"),
        ("throughput --lora-assignment random", "needs --lora-path"),
        ("throughput --lora-path x --max-loras 2", "--max-loras 2 needs as many --lora-path"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(command, line, cause):
    assert cause in command(line)


@pytest.mark.slow
def test_an_adapter_and_a_trace(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter", **KINDS["blocks"]).lora_path
    line = (
        f"bench throughput --model {tiny} --enforce-eager --num-prompts 2 --input-len 8 "
        f"--output-len 2 --lora-path {adapter} --profile {tmp_path}/trace "
        f"--output-json {tmp_path}/o"
    )
    assert main(line.split()) == 0
    assert json.loads((tmp_path / "o").read_text())["lora_paths"] == [adapter]
    assert "stepgraph: launch" in (tmp_path / "trace").read_text()
