"""A model for lm-evaluation-harness. Importing this registers it as "stepgraph".

python -m stepgraph.lm_eval --model stepgraph --model_args pretrained=MODEL --tasks TASK
"""

import copy
import itertools
import logging
import os
from typing import Any

import jinja2
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import AutoTokenizer

from stepgraph.config import checks
from stepgraph.evaluation.evaluator import Evaluator
from stepgraph.llm import LLM
from stepgraph.models.loading.checkpoint import Checkpoint
from stepgraph.models.loading.pretrained import pretrained_arguments
from stepgraph.outputs import CompletionOutput
from stepgraph.runtime.text.tokenizer_loading import fetch_files

__all__ = ["StepgraphLM"]

logger = logging.getLogger("stepgraph")

_LoglikelihoodRequest = tuple[tuple[str, str] | None, list[int], list[int]]
"""The harness's cache key, the context's tokens and the continuation's."""
_SAMPLE_TEXT = "Hello there,\ncafé"


@register_model("stepgraph")
class StepgraphLM(TemplateLM):
    """Owns an engine, and tokenizes the harness's requests for it as the `hf` model does.

    `pretrained` is a name, a folder or an `LLM`. Arguments not named here go to `LLM`.
    """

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
        *,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        # The harness passes these to every model, asked for or not.
        logger.info(
            "the engine batches and places itself: batch_size=%s, max_batch_size=%s and "
            "device=%s are not used",
            batch_size,
            max_batch_size,
            device,
        )
        self.max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, 1)
        if add_bos_token is not None:
            checks.flag("add_bos_token", add_bos_token)
        self._add_special_tokens = add_bos_token is not False
        self._template_arguments = checks.mapping("chat_template_args", chat_template_args or {})
        if enable_thinking is not None:
            self._template_arguments["enable_thinking"] = enable_thinking

        if isinstance(pretrained, LLM):
            if arguments:
                names = ", ".join(arguments)
                raise ValueError(f"{names} cannot change an LLM that is already built")
            self.llm = pretrained
        else:
            arguments.setdefault("max_model_len", max_length)
            self.llm = LLM(pretrained, **arguments)
        self._evaluator = Evaluator(self.llm, max_length)
        if template := self.llm._config.chat_template:
            self._template_arguments.setdefault("chat_template", template)

        self.tokenizer = _load_tokenizer(self.llm, add_bos_token)
        self._prefix_token_id = self._choose_prefix_token(prefix_token_id)
        self._think_end = self._think_end_text(think_end_token)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_token_id

    @property
    def max_length(self) -> int:
        return self._evaluator.max_length

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            return self._encode(string, self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {
            "tokenize": False,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
            **self._template_arguments,
        }
        try:
            return self.tokenizer.apply_chat_template(chat_history, **options)
        except jinja2.TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) == len(chat_history):
                raise
            logger.warning("like the hf model, leaving out the system message: %s", error)
            return self.tokenizer.apply_chat_template(others, **options)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(request.args[0]) for request in requests]
        all_windows = list(itertools.chain.from_iterable(documents))
        results = iter(self._loglikelihood_tokens(all_windows, disable_tqdm))
        totals = []
        for windows in documents:
            window_results = itertools.islice(results, len(windows))
            totals.append(sum(logprob for logprob, _ in window_results))
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        engine_requests = []
        untils = []
        for request in requests:
            context, gen_kwargs = request.args
            gen_kwargs = dict(normalize_gen_kwargs(gen_kwargs, self.max_gen_toks))
            until = [text for text in gen_kwargs.pop("until") if text]
            untils.append(until)
            ids = self._encode(context, self.tokenizer.bos_token) or [self.prefix_token_id]
            # Stop strings such as a blank line are meant for the answer, not for the thinking.
            engine_requests.append((ids, [] if self._think_end else until, gen_kwargs))

        texts = []
        completions = self._evaluator.generate(engine_requests, use_tqdm=not disable_tqdm)
        for request, until, completion in zip(requests, untils, completions, strict=True):
            texts.append(self._answer(completion, until))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _loglikelihood_tokens(
        self, requests: list[_LoglikelihoodRequest], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        results = self._evaluator.score(pairs, use_tqdm=not disable_tqdm)
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _choose_prefix_token(self, asked: int | None) -> int:
        if asked is not None:
            return checks.integer("prefix_token_id", asked, 0, len(self.tokenizer) - 1)
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def _think_end_text(self, marker: str | int | None) -> str | None:
        """The marker is text or a token id, which the command line may give as digits."""
        if marker is None:
            return None
        if isinstance(marker, str):
            if not marker.isdigit():
                return marker
            marker = int(marker)
        token = checks.integer("think_end_token", marker, 0, len(self.tokenizer) - 1)
        return self.tokenizer.decode(token)

    def _encode(self, text: str, first_token: str | None) -> list[int]:
        """A text that starts with `first_token`, as a chat's does, gets no second one."""
        starts_with_it = bool(first_token and text.startswith(first_token))
        return self.tok_encode(text, self._add_special_tokens and not starts_with_it)

    def _windows(self, text: str) -> list[_LoglikelihoodRequest]:
        windows = get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return [(None, context, scored) for context, scored in map(make_disjoint_window, windows)]

    def _answer(self, completion: CompletionOutput, until: list[str]) -> str:
        if self._think_end:  # the marker may be a special token, which this text keeps
            return postprocess_generated_text(completion.text, until, self._think_end)
        # The hf model decodes the new tokens alone, which may drop a first space.
        text = self.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        endings = [*until, self.tokenizer.eos_token or ""]
        if isinstance(completion.stop_reason, str):  # it may be one of `stop` in gen_kwargs
            endings.append(completion.stop_reason)
        return postprocess_generated_text(text, endings, None)


def _load_tokenizer(llm: LLM, add_bos_token: bool | None) -> Any:
    """The `hf` model's tokenizer. The engine's follows tokenizer.json, and can differ from it."""
    engine_tokenizer = llm.get_tokenizer()
    config = llm.llm_engine.model_config
    name = os.path.expanduser(config.tokenizer)
    revision = None if os.path.isdir(name) else config.tokenizer_revision
    checkpoint = Checkpoint(name, revision, llm._config.hub_access)
    fetch_files(checkpoint)
    source, options = pretrained_arguments(checkpoint)
    if add_bos_token is not None:
        options["add_bos_token"] = add_bos_token
    tokenizer = AutoTokenizer.from_pretrained(
        source, trust_remote_code=config.trust_remote_code, mistral_format=False, **options
    )
    tokenizer.name_or_path = name  # `source` may be a folder of the hub's cache
    if _round_trips(tokenizer) or not _round_trips(engine_tokenizer):
        tokenizer.chat_template = engine_tokenizer.chat_template  # the caller may have set one
        return tokenizer
    logger.warning(
        "transformers' %s garbles this checkpoint's text, so its tokenizer.json is used, and "
        "scores will differ from the hf model's",
        type(tokenizer).__name__,
    )
    if add_bos_token:
        engine_tokenizer = copy.deepcopy(engine_tokenizer)  # the engine may have other users
        engine_tokenizer.add_bos_token = True
    return engine_tokenizer


def _round_trips(tokenizer: Any) -> bool:
    ids = tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False)
    return tokenizer.decode(ids) == _SAMPLE_TEXT


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
