"""The fields of a result that come from the engine's output."""

import contextlib
import json
from typing import TYPE_CHECKING, Any

from stepgraph.protocol.logprobs import describe_logprobs
from stepgraph.sampling_params import SamplingParams

if TYPE_CHECKING:
    from stepgraph.outputs import RequestOutput
    from stepgraph.runtime.text.parsing.chats import PreparedChat


def describe(
    output: "RequestOutput", params: SamplingParams, thinking_end: str, chat: "PreparedChat | None"
) -> dict[str, Any]:
    """`thinking_end` is the marker that an answer in JSON may follow."""
    grammar = params.structured_outputs
    wants_json = grammar is not None and grammar.constraint()[0] in ("json", "json_object")
    if chat and chat.forces_call:  # the grammar is ours, not the row's
        wants_json = False
    completions = []
    for completion in output.outputs:
        entry: dict[str, Any] = {
            "text": completion.text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        answer = completion.text
        if chat and chat.answer_format:
            parser = chat.parse(completion.text, completion.token_ids)
            entry["message"] = parser.message()
            entry["finish_reason"] = parser.finish_reason(entry["finish_reason"])
            answer = entry["message"]["content"] or ""
        if wants_json:
            entry |= _parsed_answer(answer, completion.finish_reason, thinking_end)
        if completion.logprobs is not None:
            entry["logprobs"] = describe_logprobs(completion.logprobs)
        completions.append(entry)

    fields: dict[str, Any] = {
        "prompt": output.prompt,
        "prompt_tokens": len(output.prompt_token_ids),
        "outputs": completions,
    }
    if params.logprobs is not None and not params.logprob_token_ids:  # listed ids all count
        fields["top_logprobs"] = params.logprobs
    failed = [completion for completion in output.outputs if completion.finish_reason == "error"]
    if failed:
        fields["error"] = failed[0].stop_reason
    if output.prompt_logprobs is not None:
        fields["prompt_logprobs"] = describe_logprobs(output.prompt_logprobs)
    return fields


def _parsed_answer(whole: str, finish_reason: str | None, thinking_end: str) -> dict[str, Any]:
    """Nothing for an answer that was cut short: the start of a number would parse too."""
    for text in (whole, whole.partition(thinking_end)[2]):
        with contextlib.suppress(ValueError, RecursionError):
            answer = json.loads(text)
            json.dumps(answer, allow_nan=False)  # 1e999 parses, and cannot be written again
            if finish_reason == "stop" or isinstance(answer, dict | list):
                return {"json": answer}
    return {}
