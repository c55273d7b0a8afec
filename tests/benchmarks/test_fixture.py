"""What each method of `stepgraph_benchmark` runs, and records. A fake clock counts the steps."""

from types import SimpleNamespace

import pytest

from stepgraph.benchmarks import engine as engine_module
from stepgraph.benchmarks.engine import BenchmarkEngine, UnsupportedCase
from stepgraph.benchmarks.fixture import LatencyBenchmark
from stepgraph.benchmarks.floor import decode_step_bytes
from stepgraph.benchmarks.session import EngineSession, EngineSettings
from stepgraph.models import registry
from stepgraph.models.families.qwen import Qwen3
from tests.benchmarks.arguments import SMALL
from tests.engines import engine_of, greedy, metric, prompts_of, run, run_ahead
from tests.runtime.lora.adapters import KINDS, save_adapter
from tests.runtime.multimodal.checkpoints import save_embedder, save_whisper

pytestmark = pytest.mark.usefixtures("small_probe")
ROUNDS = 2


class FakeBenchmark:
    """test_plugin.py runs pytest-benchmark's own fixture, which xdist turns off here."""

    enabled = True

    def __init__(self):
        self.extra_info = {}
        self.data = []
        self.stats = SimpleNamespace(stats=self)

    def pedantic(self, target, rounds):
        for _ in range(rounds):
            target()


@pytest.fixture
def results():
    return FakeBenchmark()


@pytest.fixture
def timed(llm, tiny, results):
    settings = EngineSettings.from_arguments({"model": tiny} | SMALL, [])
    engine = BenchmarkEngine(llm, *settings)
    return LatencyBenchmark(results, SimpleNamespace(engine=lambda _: engine), settings, ROUNDS)


@pytest.fixture
def timed_with():
    """For an engine of the test's own."""
    session = EngineSession()

    def make(model, lora_paths=(), **arguments):
        settings = EngineSettings.from_arguments({"model": model} | SMALL | arguments, lora_paths)
        return LatencyBenchmark(FakeBenchmark(), session, settings, ROUNDS)

    make.session = session
    yield make
    session.close()


def count_as_time(monkeypatch, count):
    monkeypatch.setattr(engine_module, "time", SimpleNamespace(perf_counter=count))


def count_prefilled_tokens(monkeypatch, llm):
    totals = engine_of(llm).core.output_processor.totals
    count_as_time(monkeypatch, lambda: totals.prompt_tokens - totals.cached_tokens)


@pytest.mark.parametrize("steps_in_flight", [1, 3])
def test_a_decode_result_is_one_finished_step(timed, llm, results, monkeypatch, steps_in_flight):
    monkeypatch.setattr(engine_of(llm).core, "max_steps_in_flight", 1)  # restored afterwards
    run_ahead(llm, steps_in_flight)
    count_as_time(monkeypatch, lambda: metric(llm, "generation_tokens"))
    assert timed.decode(batch_size=3, context=40, steps=4) == 3
    assert results.data == [3] * ROUNDS

    info = results.extra_info
    assert info["tokens_per_step"] == 3
    assert 40 < info["mean_context"] < 60
    assert info["floor_bytes"] == sum(decode_step_bytes(llm, 3, info["mean_context"]))
    assert info["floor_share"] == pytest.approx(info["floor_bytes"] / info["memory_bandwidth"] / 3)
    assert not engine_of(llm).core.has_unfinished_requests()


@pytest.mark.parametrize(("prefix_len", "prefilled"), [(0, 2 * 40), (32, 2 * 8)])
def test_only_a_stated_prefix_is_cached(timed, llm, results, monkeypatch, prefix_len, prefilled):
    count_prefilled_tokens(monkeypatch, llm)
    timed.first_token(40, batch_size=2, prefix_len=prefix_len)
    assert results.data == [prefilled] * ROUNDS
    assert results.extra_info["cached_tokens"] == 2 * prefix_len


def test_a_repeated_prompt_is_prefilled_in_every_round(timed, llm, results, monkeypatch):
    count_prefilled_tokens(monkeypatch, llm)
    prompts = prompts_of(40)
    assert timed.generate(prompts, greedy(1)) == 40
    token_ids = prompts[0]["prompt_token_ids"]
    assert timed.generate(token_ids, greedy(1)) == timed.generate([token_ids], greedy(1)) == 40
    assert timed(lambda: run(llm, prompts, greedy(1))) == 40
    assert timed(lambda: run(llm, prompts, greedy(1)), keep_prefix_cache=True) == 8


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: x.decode(9), UnsupportedCase, "max_num_seqs=8"),
        (lambda x: x.decode(1, 250), UnsupportedCase, "max_model_len is 256"),
        (lambda x: x.first_token(256), UnsupportedCase, "max_model_len is 256"),
        (lambda x: x.decode(2, 8, prefix_len=8), ValueError, "prefix_len"),
        (lambda x: x.decode(2, 8, n=2), ValueError, "n cannot be set"),
        (lambda x: x.first_token(8, max_tokens=2), ValueError, "max_tokens cannot be set"),
        (lambda x: x.sampler(2, logits="spiky"), ValueError, "logits"),
    ],
)
def test_a_case_that_cannot_run_is_refused(timed, results, call, error, cause):
    with pytest.raises(error, match=cause):
        call(timed)
    assert not results.data


def test_a_batch_that_outgrows_the_kv_cache_is_refused(timed_with, tiny):
    timed = timed_with(tiny, num_gpu_blocks_override=9, max_model_len=128, enforce_eager=True)
    with pytest.raises(UnsupportedCase, match="did not keep decoding together"):
        timed.decode(4, 40, steps=2)


@pytest.mark.slow
def test_adapters_are_used_in_turn(timed_with, tiny, tmp_path, monkeypatch):
    paths = [save_adapter(tiny, tmp_path / f"{n}", n, **KINDS["blocks"]).lora_path for n in (0, 1)]
    timed = timed_with(tiny, paths)
    used = []
    prepare = engine_module.UniprocExecutor.prepare

    def recording(self, raw_requests):
        used.extend(raw.lora.lora_path for raw in raw_requests)
        return prepare(self, raw_requests)

    monkeypatch.setattr(engine_module.UniprocExecutor, "prepare", recording)
    timed.decode(3, 8, steps=2)
    assert used == [*paths, paths[0]]
    assert timed.extra_info["engine_arguments"]["max_loras"] == 2


@pytest.mark.slow
def test_other_kinds_of_model(timed_with, tmp_path):
    whisper = timed_with(save_whisper(tmp_path / "whisper"), max_model_len=48)
    whisper.decode(2, 4, steps=2)
    assert whisper.extra_info["tokens_per_step"] == 2

    embedder = timed_with(save_embedder("bert", tmp_path / "bert"), max_model_len=32)
    assert embedder.first_token(16) > 0
    with pytest.raises(UnsupportedCase, match="pooling"):
        embedder.decode(1, 4)


@pytest.mark.slow
def test_speculation_has_steps_and_no_floor(timed_with, tiny):
    drafts = {"num_speculative_tokens": 3, "prompt_lookup_min": 1, "back_off": False}
    timed = timed_with(tiny, speculative_config={"method": "ngram"} | drafts)
    timed.decode(2, 16, steps=4, allowed_token_ids=[7])
    assert timed.extra_info["tokens_per_step"] > 2
    assert "floor_share" not in timed.extra_info


@pytest.mark.slow
def test_an_engine_in_a_worker(timed_with, tiny):
    timed = timed_with(tiny, distributed_executor_backend="mp")
    assert timed.decode(3, 40, steps=8) > 0
    assert timed.first_token(40) > 0
    assert "floor_share" not in timed.extra_info
    with pytest.raises(UnsupportedCase, match="one rank"):
        timed.sampler(2)


@pytest.mark.slow
class Mine(Qwen3):
    pass


@pytest.mark.slow
def test_start_up_closes_the_shared_engine_and_has_the_users_class(timed_with, tiny, monkeypatch):
    monkeypatch.setitem(registry._architectures, "Mine", Mine)
    timed = timed_with(tiny, enforce_eager=True, hf_overrides={"architectures": ["Mine"]})
    llm = timed_with.session.engine(timed._settings).llm
    assert 0 < timed.startup(cold=True) <= timed.extra_info["ready_seconds"]
    assert "closed" in repr(llm)
