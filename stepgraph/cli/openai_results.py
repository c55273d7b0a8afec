"""A job's results as the output file of OpenAI's Batch API."""

import array
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepgraph.cli.json_lines import encode_json, lines_by_index
from stepgraph.cli.output_file import replacing
from stepgraph.cli.progress import with_progress
from stepgraph.protocol.logprobs import chat_logprobs, completion_logprobs, vllm_prompt_logprobs

Record = Mapping[str, Any]


def check_openai_target(target: Path, job: int | None = None) -> None:
    """Raise unless `target` is new, or holds earlier results: those of `job`, if it is known."""
    start = '{"id": "batch_req_' + ("" if job is None else f"{job:08x}")
    if target.is_file():
        with target.open("rb") as file:
            if file.read(len(start)) not in (b"", start.encode()):
                raise ValueError(f"{target} is not this job's output; remove it, or name another")


def export_openai(results: Path, target: Path, model: str) -> None:
    """In input order. `results` are those of a finished job: one for each row."""
    created = int(time.time())
    with results.open("rb") as file, replacing(target) as output:
        indices = array.array("q")
        offsets = array.array("q")
        for line in file:
            if line.strip():
                indices.append(json.loads(line)["index"])
                offsets.append(file.tell() - len(line))
        lines = lines_by_index(file, indices, offsets)
        for line in with_progress(lines, f"Writing {target}", len(indices)):
            record = json.loads(line)
            output.write(encode_json(_batch_result(record, model, created)) + b"\n")
        check_openai_target(target, record["job"])


def _batch_result(record: Record, model: str, created: int) -> dict[str, Any]:
    name = f"{record['job']:08x}{record['checksum']:08x}{record['index']:x}"
    error = None
    body: dict[str, Any]
    if "error" in record:
        message = record["error"]
        kind = "invalid_request_error"
        error = {"code": kind, "message": message}
        body = {"error": {"message": message, "type": kind, "param": None, "code": None}}
    else:
        body = _completion(record, name) | {"created": created, "model": model}
    return {
        "id": f"batch_req_{name}",
        "custom_id": record.get("id"),
        "response": {"status_code": 400 if error else 200, "request_id": name, "body": body},
        "error": error,
    }


def _completion(record: Record, name: str) -> dict[str, Any]:
    is_chat = "messages" in record
    choices = []
    for index, output in enumerate(record["outputs"]):
        choice: dict[str, Any] = {"index": index, "logprobs": None}
        if is_chat:
            message = output.get("message") or {"role": "assistant", "content": output["text"]}
            choice["message"] = message | {"refusal": None}
        else:
            choice["text"] = output["text"]
        if "logprobs" in output:
            choice["logprobs"] = (
                chat_logprobs(output["logprobs"], record.get("top_logprobs", -1))
                if is_chat
                else completion_logprobs(output["logprobs"])
            )
        choices.append(choice | {key: output[key] for key in ("finish_reason", "stop_reason")})

    num_tokens = sum(len(output["token_ids"]) for output in record["outputs"])
    completion = {
        "id": f"chatcmpl-{name}" if is_chat else f"cmpl-{name}",
        "object": "chat.completion" if is_chat else "text_completion",
        "choices": choices,
        "usage": {
            "prompt_tokens": record["prompt_tokens"],
            "completion_tokens": num_tokens,
            "total_tokens": record["prompt_tokens"] + num_tokens,
        },
    }
    if "prompt_logprobs" in record:
        about_prompt = {"prompt_logprobs": vllm_prompt_logprobs(record["prompt_logprobs"])}
        if is_chat:
            return completion | about_prompt
        completion["choices"] = [choice | about_prompt for choice in choices]
    return completion
