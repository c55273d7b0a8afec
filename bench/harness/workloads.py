"""The workloads that every engine is timed on: wall time around `LLM.generate`."""

import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from typing import Any

ENGINE_OPTIONS = {"skip_tokenizer_init": True, "max_model_len": 2048}
GREEDY = {"temperature": 0.0}
NUCLEUS = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
EVERYTHING = NUCLEUS | {"seed": 1, "logprobs": 5, "repetition_penalty": 1.1}

RequestLengths = list[tuple[int, int]]
"""The lengths of each request's prompt and output."""


def median_seconds(run: Callable[[], object]) -> float:
    """The median of three runs, after a warm-up. Garbage collection stays on, as for users."""
    _warm_up, *times = timeit.repeat(run, "import gc; gc.enable()", number=1, repeat=4)
    return statistics.median(times)


class Timer:
    """Times `generate` on a stepgraph or vLLM engine. Owns the generator of its random prompts."""

    def __init__(self, llm: Any, params: Callable[..., Any], loras: Sequence[Any] = ()) -> None:
        self.llm = llm
        self._params = params
        self._rng = random.Random(0)
        self._loras = loras

    def prompt(self, length: int) -> dict[str, list[int]]:
        """Never the same twice, so that no prefix cache helps."""
        return {"prompt_token_ids": self._rng.choices(range(10, 30000), k=length)}

    def prompts(self, lengths: Iterable[int], prefix_length: int = 0) -> list[dict[str, list[int]]]:
        """Each has a new prefix that is common to all, and then so many tokens of its own."""
        prefix = self.prompt(prefix_length)["prompt_token_ids"]
        endings = [self.prompt(length)["prompt_token_ids"] for length in lengths]
        return [{"prompt_token_ids": prefix + ending} for ending in endings]

    def once(
        self,
        lengths: RequestLengths,
        with_lora: bool = False,
        prefix_length: int = 0,
        **sampling: Any,
    ) -> float:
        """The seconds that one call takes. With `with_lora`, requests take the adapters in turn."""
        loras = None
        if with_lora:
            loras = [self._loras[i % len(self._loras)] for i in range(len(lengths))]
        fixed = {"ignore_eos": True, "detokenize": False} | sampling
        prompts = self.prompts([length for length, _ in lengths], prefix_length)
        params = [self._params(max_tokens=length, **fixed) for _, length in lengths]
        started = time.perf_counter()
        outputs = self.llm.generate(prompts, params, use_tqdm=False, lora_request=loras)
        seconds = time.perf_counter() - started
        for output, (_, length) in zip(outputs, lengths, strict=True):
            expected = [length] * sampling.get("n", 1)
            got = [len(completion.token_ids) for completion in output.outputs]
            if got != expected:
                raise RuntimeError(f"asked for {expected} tokens and got {got}")
        return seconds

    def typical(self, lengths: RequestLengths, repeats: int = 3, **sampling: Any) -> float:
        """The median seconds of `repeats` calls, after a warm-up."""
        self.once(lengths, **sampling)
        return statistics.median([self.once(lengths, **sampling) for _ in range(repeats)])

    def step_ms(
        self, batch: int, context: int = 128, steps: int = 256, repeats: int = 3, **sampling: Any
    ) -> float:
        """A decode step's time, from two runs that differ by `steps` tokens: prefill cancels."""
        short = self.typical([(context, 16)] * batch, repeats, **sampling)
        long = self.typical([(context, 16 + steps)] * batch, repeats, **sampling)
        return 1e3 * (long - short) / steps

    def speculative_step_ms(self, tokens: int, **sampling: Any) -> tuple[float, float]:
        """Milliseconds a step and tokens a step at batch 1, from a long run less a short one."""
        seconds = []
        steps = []
        for count in (32, 16, 16 + tokens):  # the first captures the graphs
            before = self.speculation_count("accepted")
            seconds.append(self.once([(128, count)], **sampling))
            steps.append(count - (self.speculation_count("accepted") - before))
        extra_steps = steps[2] - steps[1]
        extra_seconds = seconds[2] - seconds[1]
        return 1e3 * extra_seconds / extra_steps, tokens / extra_steps

    def speculation_count(self, kind: str) -> int:
        """The "draft" or "accepted" tokens so far."""
        name = f"vllm:spec_decode_num_{kind}_tokens"  # both engines have it
        return sum(x.value for x in self.llm.get_metrics() if x.name == name)

    def first_token_ms(self, length: int, with_lora: bool = False, repeats: int = 9) -> float:
        return 1e3 * self.typical([(length, 1)], repeats, with_lora=with_lora, **GREEDY)

    def output_tokens_per_s(self, lengths: RequestLengths, **options: Any) -> float:
        """One run of a long job, after a warm-up with short outputs."""
        self.once([(prompt, 4) for prompt, _ in lengths], **options)
        num_tokens = options.get("n", 1) * sum(output for _, output in lengths)
        return num_tokens / self.once(lengths, **options)

    def offline_tokens_per_s(self) -> float:
        rng = random.Random(1)
        lengths = [(rng.randint(100, 1024), rng.randint(100, 1024)) for _ in range(256)]
        return self.output_tokens_per_s(lengths, temperature=0.6)

    def rollouts_tokens_per_s(self) -> float:
        return self.output_tokens_per_s([(1500, 256)] * 16, n=16, temperature=1.0, logprobs=0)

    def few_shot_tokens_per_s(self) -> float:
        return self.output_tokens_per_s([(100, 128)] * 256, prefix_length=4000, **GREEDY)

    def documents_tokens_per_s(self) -> float:
        """Counts prompt tokens, since prefill is most of the work."""
        prompt_lengths = [1000 * thousands for thousands in range(4, 16)]
        self.once([(length, 4) for length in prompt_lengths[:2]], **GREEDY)
        seconds = self.once([(length, 64) for length in prompt_lengths], **GREEDY)
        return sum(prompt_lengths) / seconds

    def score_tokens_per_s(self) -> float:
        lengths = [(1024, 1)] * 64
        return 1024 * 64 / self.typical(lengths, repeats=1, prompt_logprobs=1, **GREEDY)


WORKLOADS: dict[str, Callable[[Timer], float]] = {
    "step_b1_ms": lambda timer: timer.step_ms(1, **GREEDY),
    "step_b32_ms": lambda timer: timer.step_ms(32, **GREEDY),
    "step_b32_nucleus_ms": lambda timer: timer.step_ms(32, **NUCLEUS),
    "step_b32_everything_ms": lambda timer: timer.step_ms(32, **EVERYTHING),
    "first_token_128_ms": lambda timer: timer.first_token_ms(128),
    "first_token_2000_ms": lambda timer: timer.first_token_ms(2000),
    "first_token_32000_ms": lambda timer: timer.first_token_ms(32000, repeats=1),
    "offline_tokens_per_s": Timer.offline_tokens_per_s,
    "score_tokens_per_s": Timer.score_tokens_per_s,
    "rollouts_tokens_per_s": Timer.rollouts_tokens_per_s,
    "few_shot_tokens_per_s": Timer.few_shot_tokens_per_s,
    "documents_tokens_per_s": Timer.documents_tokens_per_s,
}
USUAL = list(WORKLOADS)
WORKLOADS |= {
    "token_b1_repeating_ms": lambda timer: timer.step_ms(1, allowed_token_ids=[7], **GREEDY),
    "step_b32_adapters_ms": lambda timer: timer.step_ms(32, with_lora=True, **GREEDY),
    "first_token_2000_adapter_ms": lambda timer: timer.first_token_ms(2000, with_lora=True),
}
"""These are for engines with a feature switched on."""

_LONG_CONTEXTS = {
    "few_shot_tokens_per_s": 8192,
    "documents_tokens_per_s": 16384,
    "first_token_32000_ms": 32768,
}


def max_model_len_for(workloads: Iterable[str]) -> int:
    lengths = [_LONG_CONTEXTS.get(name, 0) for name in workloads]
    return max([ENGINE_OPTIONS["max_model_len"], *lengths])


def usual_workloads(max_model_len: int) -> list[str]:
    """Without those whose contexts are too long."""
    return [name for name in USUAL if _LONG_CONTEXTS.get(name, 0) <= max_model_len]
