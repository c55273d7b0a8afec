"""A model for lm-evaluation-harness. Importing this registers it as "stepgraph".

python -m stepgraph.lm_eval --model stepgraph --model_args pretrained=MODEL --tasks TASK
"""

import itertools
import logging
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from stepgraph import checks
from stepgraph.inputs import TokensPrompt
from stepgraph.llm import LLM
from stepgraph.sampling_params import SamplingParams

__all__ = ["StepgraphLM"]

logger = logging.getLogger("stepgraph")

_Scored = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("stepgraph")
class StepgraphLM(TemplateLM):
    """`pretrained` is a name, a folder or an `LLM`. Arguments not named here go to `LLM`."""

    def __init__(
        self,
        pretrained: str | LLM,
        max_gen_toks: int = 256,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        # The harness passes these to every model, asked for or not.
        logger.info(
            "the engine batches and places itself: batch_size=%s, max_batch_size=%s and "
            "device=%s are not used",
            *(batch_size, max_batch_size, device),
        )
        if max_length is not None:
            arguments["max_model_len"] = max_length
        self._add_bos = add_bos_token is not False
        self._template_options = (
            {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        )
        if isinstance(pretrained, LLM) and arguments:
            raise ValueError(f"{', '.join(arguments)} cannot change an LLM that is already built")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **arguments)
        self.tokenizer, self.max_gen_toks = self.llm.get_tokenizer(), max_gen_toks

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def max_length(self) -> int:
        """A scored prompt holds one token more than this, and leaves room for one of output."""
        return self.llm.max_model_len - 2

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # a chat template has already written BOS
            bos = self.tokenizer.bos_token
            add_special_tokens = self._add_bos and not (bos and string.startswith(bos))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_options,
        )

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([*itertools.chain(*documents)], disable_tqdm))
        totals = [sum(next(scores)[0] for _ in windows) for windows in documents]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts, params = [], []
        for context, options in (request.args for request in requests):
            fields = normalize_gen_kwargs(options, self.max_gen_toks)
            wanted = fields["max_gen_toks"]
            room = self.llm.max_model_len - wanted
            if room < 1:
                raise ValueError(f"max_gen_toks={wanted} leaves no room for a prompt")
            ids = self.tok_encode(context) or [self.prefix_token_id]
            prompts.append(TokensPrompt(prompt_token_ids=ids[-room:]))
            params.append(_sampling_params(**fields))
        texts = [x.outputs[0].text for x in self._run(prompts, params, disable_tqdm)]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _loglikelihood_tokens(
        self, requests: list[_Scored], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if any(not 0 < len(continuation) <= self.max_length for _, _, continuation in requests):
            raise ValueError(f"a continuation must have 1 to {self.max_length} tokens")
        prompts = [
            TokensPrompt(prompt_token_ids=(context + continuation)[-1 - self.max_length :])
            for _, context, continuation in requests
        ]
        params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs, results = self._run(prompts, params, disable_tqdm), []
        for (key, _, continuation), output in zip(requests, outputs, strict=True):
            scores, tail = output.prompt_logprobs, slice(-len(continuation), None)
            total = float(scores.logprobs[tail, 0].sum(dtype=float))
            results.append((total, bool((scores.ranks[tail, 0] == 1).all())))
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def _windows(self, text: str) -> list[_Scored]:
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return [(None, context, scored) for context, scored in map(make_disjoint_window, windows)]

    def _run(self, prompts: list[TokensPrompt], params: Any, disable_tqdm: bool) -> list[Any]:
        outputs = self.llm.generate(prompts, params, use_tqdm=not disable_tqdm)
        for completion in (output.outputs[0] for output in outputs):
            if completion.finish_reason == "error":  # it must not pass for a wrong answer
                raise RuntimeError(f"a request failed: {completion.stop_reason}")
        return outputs


def _sampling_params(
    max_gen_toks: int, until: list[str], do_sample: bool, num_beams: int = 1, **fields: Any
) -> SamplingParams:
    checks.choice("num_beams", num_beams, [1])
    known = vars(SamplingParams())
    for name in fields.keys() - known.keys():
        raise ValueError(f"cannot generate with {name!r}; {checks.nearest(name, known)}")
    fields.setdefault("temperature", float(do_sample))
    params = SamplingParams(**fields, max_tokens=max_gen_toks)
    params.stop = [*filter(None, until), *(params.stop or ())]
    return params


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
