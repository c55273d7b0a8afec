"""`LatencyBenchmark`, the object behind the `stepgraph_benchmark` fixture."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from stepgraph.benchmarks.decode import decoding, step_seconds_across_ranks
from stepgraph.benchmarks.engine import BenchmarkEngine, lora_requests, plan_without_loading
from stepgraph.benchmarks.environment import describe_environment
from stepgraph.benchmarks.floor import decode_step_bytes
from stepgraph.benchmarks.jobs import BenchmarkRequest, run_job
from stepgraph.benchmarks.prompts import Prompt, RandomPrompts, new_salt, salted
from stepgraph.benchmarks.session import EngineSession, EngineSettings
from stepgraph.benchmarks.startup import StartupTimes, time_startup
from stepgraph.benchmarks.step_parts import input_preparation_timer, sampler_timer
from stepgraph.config import checks
from stepgraph.runtime.engine.prompt import is_token_ids
from stepgraph.sampling_params import SamplingParams

_GREEDY = {"temperature": 0.0}
_STARTUP_PROMPT_LEN = 16


class LatencyBenchmark:
    """Times one case and gives it to pytest-benchmark. A test calls one method, once.

    Each method returns the median in seconds. `sampling` are fields of `SamplingParams`; without
    any, decoding is greedy. Requests take the engine's adapters in turn.
    """

    def __init__(
        self, benchmark: Any, session: EngineSession, settings: EngineSettings, rounds: int
    ) -> None:
        """`benchmark` is pytest-benchmark's fixture."""
        self._benchmark = benchmark
        self._session = session
        self._settings = settings
        self._rounds = rounds
        self.extra_info: dict[str, Any] = benchmark.extra_info
        """Saved with the result."""

    def decode(
        self,
        batch_size: int = 1,
        context: int = 128,
        *,
        prefix_len: int = 0,
        steps: int = 16,
        **sampling: Any,
    ) -> float:
        """One decode step, as the mean of `steps` in each round.

        The sequences start with `context` tokens, of which all share the first `prefix_len`.
        """
        checks.integer("context", context, 1)
        checks.integer("steps", steps, 1)
        _check_batch(batch_size, context, prefix_len)
        engine = self._engine()
        sampling = sampling or _GREEDY

        def prompts() -> list[Prompt]:
            return engine.prompts.batch([context] * batch_size, prefix_len)

        if not engine.is_local:
            return self._record(
                lambda: step_seconds_across_ranks(engine, prompts(), steps, **sampling)
            )

        contexts = []
        # Beside the timed rounds there are the warm-up and --benchmark-cprofile's.
        with decoding(engine, prompts(), (self._rounds + 2) * steps, **sampling) as batch:

            def one_round() -> float:
                before = batch.mean_context()
                seconds = batch.step_seconds(steps)
                contexts.append((before, batch.mean_context()))
                return seconds

            median = self._record(one_round)

        timed = self._timed_only(contexts)
        first, _ = timed[0]
        _, last = timed[-1]
        mean_context = int(first + last) // 2
        self.extra_info["mean_context"] = mean_context
        self.extra_info["tokens_per_step"] = batch_size * (last - first) / (len(timed) * steps)
        if engine.has_floor:
            floor = decode_step_bytes(engine.llm, batch_size, mean_context, prefix_len)
            self.extra_info |= engine.floor_report(sum(floor), median)
        return median

    def first_token(
        self, prompt_len: int, *, batch_size: int = 1, prefix_len: int = 0, **sampling: Any
    ) -> float:
        """From the call until each of `batch_size` new prompts has a token, or its embedding.

        The first `prefix_len` tokens are common to all, and are in the prefix cache beforehand.
        """
        checks.integer("prompt_len", prompt_len, 1)
        _check_batch(batch_size, prompt_len, prefix_len)
        engine = self._engine()
        generates = engine.plan.limits.generates
        if sampling and not generates:
            raise ValueError(f"a pooling model does not sample; leave out {', '.join(sampling)}")
        if "max_tokens" in sampling:
            raise ValueError("max_tokens cannot be set for a first token; leave it out")
        params = SamplingParams(**sampling or _GREEDY)
        prefix = engine.prompts.tokens(prefix_len)
        salt = new_salt()
        cached_tokens = []

        def one_round() -> float:
            round_salt = salt if prefix else new_salt()
            prompts = [
                engine.prompts.continuing(prefix, prompt_len - prefix_len, round_salt)
                for _ in range(batch_size)
            ]
            if not generates:
                return _embedding_seconds(engine, prompts)
            result = run_job(engine, [BenchmarkRequest(x, prompt_len, 1) for x in prompts], params)
            cached_tokens.append(result.num_cached_tokens)
            return result.seconds

        median = self._record(one_round)  # its warm-up caches the prefix
        if generates:
            self.extra_info["cached_tokens"] = max(self._timed_only(cached_tokens))
        if engine.has_floor:
            self.extra_info |= engine.floor_report(
                decode_step_bytes(engine.llm, batch_size, prompt_len).weights, median
            )
        return median

    def sampler(self, batch_size: int, *, logits: str = "peaked", **sampling: Any) -> float:
        """Sampling one step's tokens from "flat" or "peaked" logits."""
        checks.integer("batch_size", batch_size, 1)
        with sampler_timer(self._engine(), batch_size, logits, **sampling or _GREEDY) as timer:
            return self._record(timer)

    def input_preparation(self, batch_size: int) -> float:
        """Building one decode step's inputs on the device."""
        checks.integer("batch_size", batch_size, 1)
        with input_preparation_timer(self._engine(), batch_size) as timer:
            return self._record(timer)

    def generate(self, prompts: Any, sampling_params: Any = None) -> float:
        """One `LLM.generate` of your own prompts. No round finds an earlier one's prefixes."""
        engine = self._engine()
        is_single = isinstance(prompts, str | Mapping) or is_token_ids(prompts)
        prompts = [prompts] if is_single else list(prompts)
        loras = engine.loras_in_turn(len(prompts))

        def one_round() -> float:
            salt = new_salt()
            unseen = [salted(prompt, salt) for prompt in prompts]
            return engine.seconds(
                lambda: engine.llm.generate(
                    unseen, sampling_params, use_tqdm=False, lora_request=loras
                )
            )

        return self._record(one_round)

    def __call__(self, work: Callable[[], object], *, keep_prefix_cache: bool = False) -> float:
        """Any function that uses `stepgraph_llm`. The prefix cache is emptied before each round."""
        engine = self._engine()
        if engine.loras:
            raise ValueError("adapters cannot be given to your function; pass it a LoRARequest")
        if engine.config.kv_transfer_config and not keep_prefix_cache:
            raise ValueError(
                "a KV connector would keep the prompts between rounds; time them with "
                "`generate`, or pass keep_prefix_cache=True"
            )

        def one_round() -> float:
            if not keep_prefix_cache:
                engine.llm.reset_prefix_cache()
            return engine.seconds(work)

        return self._record(one_round)

    def startup(self, *, cold: bool = False) -> float:
        """From the start of a new process to its first output. `cold` compiles everything, once."""
        self._session.close()  # the new process needs the GPU's memory
        config = copy.deepcopy(self._settings.config)
        loras = lora_requests(self._settings.lora_paths)
        plan = plan_without_loading(config)
        prompts = RandomPrompts.for_plan(plan, config.seed)
        self.extra_info |= describe_environment(config, plan, loras)
        times: list[StartupTimes] = []

        def one_round() -> float:
            (prompt,) = prompts.batch([_STARTUP_PROMPT_LEN])
            with tempfile.TemporaryDirectory() as empty_cache:
                if cold:
                    config.compilation_config.cache_dir = empty_cache
                times.append(time_startup(config, prompt, loras))
            return times[-1].first_output

        if cold:
            self._rounds = 1
        median = self._record(one_round, warm_up=not cold)  # the warm-up fills the compile cache
        timed = self._timed_only(times, warm_up=not cold)
        self.extra_info["ready_seconds"] = statistics.median(x.ready for x in timed)
        return median

    def _engine(self) -> BenchmarkEngine:
        engine = self._session.engine(self._settings)
        self.extra_info |= describe_environment(engine.config, engine.plan, engine.loras)
        return engine

    def _record(self, one_round: Callable[[], float], warm_up: bool = True) -> float:
        """`one_round` returns its own time, which replaces what pytest-benchmark measured.

        That would be of the whole call: many steps, and the work of setting them up.
        """
        times = []
        if warm_up:  # first, so that a case that is refused leaves no empty result
            times.append(one_round())
        self._benchmark.pedantic(lambda: times.append(one_round()), rounds=self._rounds)
        timed = self._timed_only(times, warm_up)
        if self._benchmark.enabled:
            self._benchmark.stats.stats.data[:] = timed
        return statistics.median(timed)

    def _timed_only(self, values: list[Any], warm_up: bool = True) -> list[Any]:
        """Of a value for each round that ran: those of the timed rounds."""
        return values[int(warm_up) :][: self._rounds]


def _check_batch(batch_size: int, length: int, prefix_len: int) -> None:
    checks.integer("batch_size", batch_size, 1)
    checks.integer("prefix_len", prefix_len, 0, length - 1)


def _embedding_seconds(engine: BenchmarkEngine, prompts: list[Prompt]) -> float:
    engine.require_length(len(prompts[0]["prompt_token_ids"]), "the prompts each")
    loras = engine.loras_in_turn(len(prompts))
    task, *_ = engine.llm.get_supported_tasks()
    return engine.seconds(
        lambda: engine.llm.encode(prompts, pooling_task=task, use_tqdm=False, lora_request=loras)
    )
