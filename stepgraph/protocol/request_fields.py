"""The fields of one request, under the names of `generate`, `chat` and OpenAI's API."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stepgraph.config import checks
from stepgraph.lora.request import LoRARequest
from stepgraph.sampling_params import SamplingParams

SAMPLING_FIELDS = tuple(
    field.name for field in dataclasses.fields(SamplingParams) if field.name != "output_kind"
)
PROMPT_FIELDS = ("prompt", "prompt_token_ids", "messages", "encoder_prompt")
_PROMPT_PARTS = ("cache_salt", "multi_modal_data", "mm_processor_kwargs", "decoder_prompt")
_TEMPLATE_OPTIONS = (
    "tools",
    "documents",
    "reasoning_effort",
    "chat_template",
    "chat_template_content_format",
    "add_generation_prompt",
    "continue_final_message",
)
_MESSAGE_OPTIONS: dict[str, list[Any]] = {
    "tool_choice": ["auto", "none"],
    "parallel_tool_calls": [True, False],
    "include_reasoning": [True],
}
"""Fields that shape a chat's answer, and the values that change nothing for any other prompt."""
_OTHER_FIELDS = (
    "chat_template_kwargs",
    "lora_request",
    "max_completion_tokens",
    "response_format",
    "top_logprobs",
    "vllm_xargs",
)

_STRUCTURED = "use response_format or structured_outputs"
_NO_BEAMS = "only Python has beam search, as LLM.beam_search"
UNSUPPORTED_FIELDS: dict[str, tuple[list[Any], str]] = {
    "add_special_tokens": ([], "pass prompt_token_ids to choose them"),
    "bad_words_ids": ([[]], "use bad_words"),
    "best_of": ([1], "use n, which returns every completion"),
    "do_sample": ([True], "use temperature 0"),
    "echo": ([False], "a result has its prompt, and prompt_logprobs scores it"),
    "enable_thinking": ([], "put it in chat_template_kwargs"),
    "eos_token_id": ([], "use stop_token_ids"),
    "function_call": ([], "use tools"),
    "functions": ([[]], "use tools"),
    "generation_config": ([{}], "use sampling_params"),
    "guided_choice": ([], _STRUCTURED),
    "guided_decoding": ([], _STRUCTURED),
    "guided_grammar": ([], _STRUCTURED),
    "guided_json": ([], _STRUCTURED),
    "guided_regex": ([], _STRUCTURED),
    "guided_whitespace_pattern": ([], _STRUCTURED),
    "length_penalty": ([1], _NO_BEAMS),
    "logits_processors": ([[]], "only Python can pass them, to LLM"),
    "lora_path": ([], "use lora_request"),
    "max_length": ([], "use max_tokens"),
    "max_new_tokens": ([], "use max_tokens"),
    "max_output_tokens": ([], "use max_tokens"),
    "min_new_tokens": ([], "use min_tokens"),
    "modalities": ([["text"]], "answers are text"),
    "no_repeat_ngram_size": ([0], "use repetition_penalty"),
    "num_beams": ([1], _NO_BEAMS),
    "num_return_sequences": ([1], "use n"),
    "prompt_embeds": ([], "only Python can pass a tensor"),
    "stop_sequence": ([], "use stop"),
    "stop_sequences": ([[]], "use stop"),
    "stop_strings": ([[]], "use stop"),
    "stop_words": ([[]], "use stop"),
    "structural_tag": ([], _STRUCTURED),
    "suffix": ([""], "write the model's fill-in-the-middle tokens into the prompt"),
    "tokenization_kwargs": ([{}], "pass prompt_token_ids"),
    "truncate_prompt_tokens": ([], "shorten the prompt"),
    "typical_p": ([1], "use top_p or min_p"),
    "use_beam_search": ([False], _NO_BEAMS),
    "verbosity": (["medium"], "ask for it in a message"),
    "web_search_options": ([], "nothing is fetched from the network"),
}
"""Fields that would shape an answer elsewhere: the values that change nothing, and what to do."""

FIELDS = (
    *SAMPLING_FIELDS,
    *PROMPT_FIELDS,
    *_PROMPT_PARTS,
    *_TEMPLATE_OPTIONS,
    *_MESSAGE_OPTIONS,
    *_OTHER_FIELDS,
    *UNSUPPORTED_FIELDS,
)


class ChatOnlyField(ValueError):
    """A request that is no chat has a field for chats."""


@dataclass(frozen=True)
class RequestFields:
    """A request in the engine's terms. Its chat is not rendered yet, nor its values checked."""

    prompt: dict[str, Any]
    """As `generate` takes it. For a chat, only what goes beside the rendered text."""
    messages: Any
    """None unless it is a chat."""
    template_options: dict[str, Any]
    sampling: dict[str, Any]
    """Only the fields of `SamplingParams` that the request sets."""
    lora_request: LoRARequest | None
    tool_choice: Any = None
    """This and the next two are arguments of `ChatPreparer.prepare`, which checks them."""
    parallel_tool_calls: bool = True
    include_reasoning: bool = True


def parse_request(given: Mapping[str, Any]) -> RequestFields:
    """`given` has only names from `FIELDS`, and no None."""
    prompts = [name for name in PROMPT_FIELDS if name in given]
    if len(prompts) != 1:
        raise ValueError(f"it needs exactly one of {', '.join(PROMPT_FIELDS)}")
    if given.get("tool_choice") == "none":
        given = {name: value for name, value in given.items() if name != "tools"}
    for name in given.keys() & UNSUPPORTED_FIELDS.keys():
        harmless, advice = UNSUPPORTED_FIELDS[name]
        if given[name] not in harmless:
            raise ValueError(f"{name!r} is not supported; {advice}")

    options = _pick(given, _TEMPLATE_OPTIONS)
    kwargs = checks.mapping("chat_template_kwargs", given.get("chat_template_kwargs", {}))
    for name, value in kwargs.items():
        set_once(options, name, value)
    message_options = _pick(given, tuple(_MESSAGE_OPTIONS))
    if "messages" not in given:
        for_chats = [name for name, value in options.items() if value != []]
        for_chats += [
            name for name, x in message_options.items() if x not in _MESSAGE_OPTIONS[name]
        ]
        if for_chats:
            raise ChatOnlyField(f"{for_chats[0]} is for chats, so it needs messages")
    if "messages" in given and "multi_modal_data" in given:
        raise ValueError("a chat takes images as parts of its messages, not in multi_modal_data")
    return RequestFields(
        prompt=_pick(given, ("prompt", "prompt_token_ids", "encoder_prompt", *_PROMPT_PARTS)),
        messages=given.get("messages"),
        template_options=options,
        sampling=_sampling(given),
        lora_request=_lora_request(given.get("lora_request")),
        **message_options,
    )


def set_once(fields: dict[str, Any], name: str, value: Any) -> None:
    if fields.setdefault(name, value) is not value and fields[name] != value:
        raise ValueError(f"it sets {name} twice, to different values")


def _pick(given: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name in names}


def _sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    sampling = _pick(given, SAMPLING_FIELDS)
    if "max_completion_tokens" in given:  # OpenAI's newer name, which wins there too
        sampling["max_tokens"] = given["max_completion_tokens"]
    if "vllm_xargs" in given:
        set_once(sampling, "extra_args", given["vllm_xargs"])

    # In OpenAI's chats `logprobs` is a flag, and `top_logprobs` the number of alternatives.
    if sampling.get("logprobs") is True:
        sampling["logprobs"] = given.get("top_logprobs", 0)
    elif given.get("top_logprobs"):
        raise ValueError("top_logprobs needs logprobs to be true")
    elif sampling.get("logprobs") is False:
        sampling["logprobs"] = None

    if "response_format" in given:
        if "structured_outputs" in given:
            raise ValueError("it has both response_format and structured_outputs")
        sampling["structured_outputs"] = _structured_outputs(given["response_format"])
    return sampling


def _structured_outputs(response_format: Any) -> dict[str, Any] | None:
    fields = checks.mapping("response_format", response_format)
    kinds = ["text", "json_object", "json_schema", "structural_tag"]
    kind = checks.choice("the type of response_format", fields.get("type"), kinds)
    if kind == "structural_tag":  # in either of vLLM's shapes, which the grammar compiler checks
        return {"structural_tag": fields}
    if kind == "json_schema":
        described = checks.mapping("json_schema in response_format", fields.get("json_schema"))
        if described.get("schema") is None:
            raise ValueError("json_schema in response_format needs its schema under 'schema'")
        return {"json": described["schema"]}
    if fields.get("schema") is not None or fields.get("json_schema") is not None:
        raise ValueError("response_format has a schema, so its type must be 'json_schema'")
    return {"json_object": True} if kind == "json_object" else None


def _lora_request(given: Any) -> LoRARequest | None:
    if given is None:
        return None
    if isinstance(given, str):
        return LoRARequest(given, 1, given)
    fields = checks.mapping("lora_request", given)
    names = [field.name for field in dataclasses.fields(LoRARequest)]
    if fields.keys() != set(names):
        checks.refuse("lora_request", f"a path, or an object with {', '.join(names)}", given)
    return LoRARequest(**fields)
