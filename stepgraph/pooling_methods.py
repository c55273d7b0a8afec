"""The methods of `LLM` for pooling models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stepgraph.compile.garbage_collection import gc_disabled
from stepgraph.config import checks
from stepgraph.inputs import PromptType, TextPairPrompt
from stepgraph.lora.request import LoRARequest
from stepgraph.models.pooling import PoolingConfig
from stepgraph.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingRequestOutput,
    ScoringRequestOutput,
)
from stepgraph.pooling_params import TASKS, PoolingParams
from stepgraph.runtime.client import EngineClient, UseTqdm
from stepgraph.runtime.engine.raw_request import raw_requests
from stepgraph.runtime.engine.tokenization import tokenization_options
from stepgraph.runtime.pooling.params import require_params, with_task
from stepgraph.runtime.pooling.scoring import ScoringJob
from stepgraph.runtime.text.tokenizer import require_tokenizer

_Prompts = PromptType | TextPairPrompt | Sequence[PromptType | TextPairPrompt]
_Params = PoolingParams | Sequence[PoolingParams] | None
_LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class PoolingMethods:
    """A base class. Each method returns its outputs in the order of its inputs.

    They pause the garbage collector: their requests leave no cycles, and collections would take a
    third of a call.
    """

    _client: EngineClient

    @gc_disabled()
    def embed(
        self,
        prompts: PromptType | Sequence[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: _Params = None,
        lora_request: _LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each prompt as one vector.

        Args:
            prompts, use_tqdm, lora_request: As for `generate`.
            truncate_prompt_tokens: Cut longer prompts to this length, or with -1 to
                `max_model_len`. Without it, a prompt that is too long is refused.
            pooling_params: One for all prompts, or one for each.
            tokenization_kwargs: As for `generate`, but truncation keeps a prompt's start.
            prompt_name: One of the checkpoint's sentence-transformers prompts, such as "query".
        """
        pooling = self._pooling("embed")
        pooling.require_task("embed")
        params = _for_each(pooling_params, "embed", prompt_name)
        options = _tokenization(tokenization_kwargs, truncate_prompt_tokens, pooling)
        outputs = self._pool(prompts, params, lora_request, options, use_tqdm)
        return list(map(EmbeddingRequestOutput.from_base, outputs))

    @gc_disabled()
    def classify(
        self,
        prompts: _Prompts,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: _Params = None,
        lora_request: _LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ClassificationRequestOutput]:
        """Give each prompt a probability for each label.

        Args:
            prompts: As for `embed`. A pair of texts is a dict with "prompt" and "text_pair".
            truncate_prompt_tokens, use_tqdm, pooling_params, lora_request, tokenization_kwargs:
                As for `embed`. Of a pair, the longer text is cut first.
        """
        pooling = self._pooling("classify")
        pooling.require_task("classify")
        params = _for_each(pooling_params, "classify")
        options = _tokenization(tokenization_kwargs, truncate_prompt_tokens, pooling)
        outputs = self._pool(prompts, params, lora_request, options, use_tqdm)
        return [ClassificationRequestOutput.from_base(x, pooling.labels) for x in outputs]

    @gc_disabled()
    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParams | None = None,
        lora_request: _LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> list[ScoringRequestOutput]:
        """Score documents against a query: by a cross-encoder, two embeddings or late interaction.

        Args:
            data_1: One query for all documents, or one for each.
            data_2: The documents.
            truncate_prompt_tokens, use_tqdm, tokenization_kwargs: As for `classify`.
            pooling_params: One for all pairs.
            lora_request: One adapter for all pairs, or with a cross-encoder one for each.
            chat_template: The text of a Jinja template, which makes a cross-encoder's prompt from
                two messages with the roles "query" and "document".
        """
        pooling = self._pooling("score")
        if not isinstance(pooling_params, PoolingParams | None):
            checks.refuse("pooling_params", "one PoolingParams for all pairs", pooling_params)
        params = pooling_params or PoolingParams()
        if chat_template is not None:
            extra = (params.extra_kwargs or {}) | {"chat_template": chat_template}
            params = replace(params, extra_kwargs=extra)
        if not (pooling.labels or isinstance(lora_request, LoRARequest | None)):
            checks.refuse("lora_request", "one adapter for all embeddings", lora_request)
        options = _tokenization(tokenization_kwargs, truncate_prompt_tokens, pooling)
        tokenizer = require_tokenizer(self._client.executor.tokenizer())
        job = ScoringJob(data_1, data_2, params, pooling, tokenizer)
        options["positions"] = job.positions
        return job.scores(self._pool(job.prompts, job.params, lora_request, options, use_tqdm))

    @gc_disabled()
    def encode(
        self,
        prompts: _Prompts,
        pooling_params: _Params = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: _LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_name: str | None = None,
    ) -> list[PoolingRequestOutput]:
        """Run any pooling task. Each result is a tensor, with a row for each token in a token task.

        Args:
            pooling_task: "embed", "classify", "token_embed" or "token_classify". It is required.
            prompts, pooling_params, truncate_prompt_tokens, use_tqdm, lora_request,
            tokenization_kwargs, prompt_name: As for `embed` and `classify`.
        """
        pooling = self._pooling("encode")
        task = checks.choice("pooling_task", pooling_task, TASKS if pooling_task else pooling.tasks)
        pooling.require_task(task)
        params = _for_each(pooling_params, task, prompt_name)
        options = _tokenization(tokenization_kwargs, truncate_prompt_tokens, pooling)
        return self._pool(prompts, params, lora_request, options, use_tqdm)

    def _pooling(self, method: str) -> PoolingConfig:
        pooling = self._client.executor.info.pooling
        if pooling is None:
            raise ValueError(f'{method} needs LLM(runner="pooling")')
        return pooling

    def _pool(
        self, prompts: Any, params: Any, lora: Any, options: dict[str, Any], use_tqdm: UseTqdm
    ) -> list[PoolingRequestOutput]:
        raw = raw_requests(prompts, params, params_name="pooling_params", lora=lora, **options)
        return self._client.prepare_and_run(raw, use_tqdm)


def _for_each(given: Any, task: str, prompt_name: str | None = None) -> Any:
    """One `PoolingParams` or a list of them, with the call's own arguments."""
    if isinstance(given, list | tuple):
        distinct = {id(params): params for params in given}
        changed = {
            key: _for_each(require_params(x), task, prompt_name) for key, x in distinct.items()
        }
        return [changed[id(params)] for params in given]
    params = with_task(given, task)
    if prompt_name is None:
        return params
    if params.prompt_name not in (None, prompt_name):
        raise ValueError("pooling_params contradicts prompt_name")
    return replace(params, prompt_name=prompt_name)


def _tokenization(
    kwargs: Mapping[str, Any] | None, truncate: int | None, pooling: PoolingConfig
) -> dict[str, Any]:
    options = tokenization_options(kwargs)
    if pooling.labels and kwargs and kwargs.get("truncation") == "only_first":
        raise ValueError('a pair is truncated "longest_first"; score has max_tokens_per_query')
    options.setdefault("truncate_prompt_tokens", truncate)
    if truncate not in (None, options["truncate_prompt_tokens"]):
        raise ValueError("tokenization_kwargs contradicts truncate_prompt_tokens")
    return options
