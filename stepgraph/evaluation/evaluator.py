"""Scoring and generating by the rules of lm-evaluation-harness's `hf` model.

It does not import the harness; `stepgraph.lm_eval` connects the two.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from stepgraph.config import checks
from stepgraph.inputs import TokensPrompt
from stepgraph.llm import LLM
from stepgraph.models.loading.generation_config import (
    SAMPLING_FIELDS,
    UNSUPPORTED_FIELDS,
    sampling_arguments,
)
from stepgraph.outputs import CompletionOutput, RequestOutput
from stepgraph.sampling_params import SamplingParams

_TRANSFORMERS_TOP_K = 50
"""What transformers samples with if neither the call nor the checkpoint has a `top_k`."""
_UNKNOWN_TO_TRANSFORMERS = ("presence_penalty", "frequency_penalty")
"""A task may set them, but the `hf` model ignores them in a checkpoint."""

_VLLM_GEN_KWARGS = (
    "seed",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "bad_words",
    "logit_bias",
    "allowed_token_ids",
    "thinking_token_budget",
    "structured_outputs",
    "extra_args",
)
"""Fields of `SamplingParams` that only the harness's vLLM model takes."""
_GEN_KWARGS = (
    "do_sample",
    "max_gen_toks",
    "max_length",
    *SAMPLING_FIELDS,
    *UNSUPPORTED_FIELDS,
    *_VLLM_GEN_KWARGS,
)


class Evaluator:
    """Owns an engine's context length for evaluation, and turns token ids into its requests."""

    def __init__(self, llm: LLM, max_length: int | None = None) -> None:
        model_config = llm.llm_engine.model_config
        if not model_config.logprobs_mode.endswith("logprobs"):
            checks.refuse("logprobs_mode", "a mode that gives logprobs", model_config.logprobs_mode)
        if max_length is None:
            max_length = llm.max_model_len
        self.max_length = checks.integer("max_length", max_length, 1, llm.max_model_len)
        self._llm = llm
        self._checkpoint_sampling = model_config.get_diff_sampling_param()

    def score(
        self, pairs: Sequence[tuple[list[int], list[int]]], use_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """For each context and continuation: its logprob, and whether it is the greedy one."""
        prompts = []
        for context, continuation in pairs:
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a continuation must have 1 to {self.max_length} tokens, "
                    f"not {len(continuation)}"
                )
            # The last token is only scored, never an input, so it does not count in max_length.
            ids = (context + continuation)[-(self.max_length + 1) :]
            prompts.append(TokensPrompt(prompt_token_ids=ids))
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)

        results = []
        outputs = self._run(prompts, params, use_tqdm)
        for (_, continuation), output in zip(pairs, outputs, strict=True):
            assert output.prompt_logprobs is not None
            logprobs = output.prompt_logprobs.logprobs[-len(continuation) :, 0]
            ranks = output.prompt_logprobs.ranks[-len(continuation) :, 0]
            results.append((float(logprobs.sum(dtype=float)), bool((ranks == 1).all())))
        return results

    def generate(
        self,
        requests: Sequence[tuple[list[int], list[str], Mapping[str, Any]]],
        use_tqdm: bool = False,
    ) -> list[CompletionOutput]:
        """Each request is a context, stop strings, and `gen_kwargs` with a `max_gen_toks`.

        Special tokens stay in the text, so that they can be stop strings.
        """
        prompts = []
        params = []
        for context, until, gen_kwargs in requests:
            ids = self._truncate(context, gen_kwargs["max_gen_toks"])
            prompts.append(TokensPrompt(prompt_token_ids=ids))
            params.append(self._sampling_params(len(ids), until, gen_kwargs))
        return [output.outputs[0] for output in self._run(prompts, params, use_tqdm)]

    def _truncate(self, context: list[int], max_gen_toks: int) -> list[int]:
        max_prompt_length = self.max_length - checks.integer("max_gen_toks", max_gen_toks, 1)
        if max_prompt_length < 1:  # max_gen_toks fills the context, but the prompt must stay
            max_prompt_length = max(self.max_length - 1, 1)
        return context[-max_prompt_length:]

    def _sampling_params(
        self, prompt_length: int, until: list[str], gen_kwargs: Mapping[str, Any]
    ) -> SamplingParams:
        for name in gen_kwargs:
            if name not in _GEN_KWARGS:
                nearest = checks.nearest(name, _GEN_KWARGS)
                raise ValueError(f"gen_kwargs has {name!r}, which is not supported; {nearest}")
        checks.choice("num_return_sequences", gen_kwargs.get("num_return_sequences", 1), [1])

        # transformers takes what a call leaves open from the checkpoint, even for greedy decoding.
        arguments: dict[str, Any] = {"top_k": _TRANSFORMERS_TOP_K}
        for name, value in self._checkpoint_sampling.items():
            if name not in gen_kwargs and name not in _UNKNOWN_TO_TRANSFORMERS:
                arguments[name] = value
        arguments |= sampling_arguments(gen_kwargs)
        arguments |= {name: gen_kwargs[name] for name in _VLLM_GEN_KWARGS if name in gen_kwargs}
        unsupported = sorted(arguments.keys() & UNSUPPORTED_FIELDS.keys())
        if unsupported:
            name = unsupported[0]
            source = "gen_kwargs" if name in gen_kwargs else "generation_config.json"
            raise ValueError(f"{source} has {name}={arguments[name]!r}, which is not supported")

        max_tokens = gen_kwargs["max_gen_toks"]
        if "max_length" in gen_kwargs:
            total = checks.integer("max_length", gen_kwargs["max_length"], prompt_length + 1)
            max_tokens = total - prompt_length
        # The hf model passes a total length, which the checkpoint's max_new_tokens overrides.
        max_tokens = min(arguments.get("max_tokens", max_tokens), self.max_length - prompt_length)

        temperature = gen_kwargs.get("temperature", float(gen_kwargs.get("do_sample", False)))
        if not temperature:  # these cannot change a greedy token, and would slow each step
            for name in ("top_k", "top_p", "min_p"):
                arguments.pop(name, None)
        overrides = {
            "n": 1,
            "temperature": temperature,
            "max_tokens": max_tokens,
            "min_tokens": min(arguments.get("min_tokens") or 0, max_tokens),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        params = SamplingParams(**arguments | overrides)
        params.stop = [*filter(None, until), *(params.stop or ())]
        return params

    def _run(self, prompts: list[TokensPrompt], params: Any, use_tqdm: bool) -> list[RequestOutput]:
        outputs = self._llm.generate(prompts, params, use_tqdm=use_tqdm)
        for output in outputs:
            completion = output.outputs[0]
            if completion.finish_reason == "error":  # or it would be graded as a wrong answer
                raise RuntimeError(f"a request failed: {completion.stop_reason}")
        return outputs
