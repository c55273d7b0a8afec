"""A job's results as the output file of OpenAI's Batch API."""

import array
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepgraph.cli.json_lines import encode_json, lines_by_index
from stepgraph.cli.output_file import replacing
from stepgraph.cli.progress import with_progress

_LOWEST_LOGPROB = -9999.0
"""What OpenAI's API gives for minus infinity."""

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
        indices, offsets = array.array("q"), array.array("q")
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
        message, kind = record["error"], "invalid_request_error"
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
            choice["message"] = {"role": "assistant", "content": output["text"], "refusal": None}
        else:
            choice["text"] = output["text"]
        if "logprobs" in output:
            describe = _chat_logprobs if is_chat else _completion_logprobs
            choice["logprobs"] = describe(output["logprobs"], record.get("top_logprobs", -1))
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
        completion["prompt_logprobs"] = record["prompt_logprobs"]
    return completion


def _chat_logprobs(positions: list[list[Record]], num_top: int) -> dict[str, Any]:
    def describe(entry: Record) -> dict[str, Any]:
        token = _token(entry)
        return {"token": token, "logprob": _logprob(entry), "bytes": list(token.encode())}

    content = [
        describe(entries[0]) | {"top_logprobs": [describe(x) for x in _best(entries, num_top)]}
        for entries in positions
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(positions: list[list[Record]], num_top: int) -> dict[str, Any]:
    """Here OpenAI's alternatives hold the chosen token too, as ours do."""
    tokens = [_token(entries[0]) for entries in positions]
    return {
        "tokens": tokens,
        "token_logprobs": [_logprob(entries[0]) for entries in positions],
        "top_logprobs": [{_token(x): _logprob(x) for x in entries[::-1]} for entries in positions],
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=0))[:-1],
    }


def _best(entries: list[Record], num_top: int) -> list[Record]:
    """`num_top` is -1 for all."""
    ranked = sorted(entries, key=lambda entry: -_logprob(entry))
    return ranked if num_top < 0 else ranked[:num_top]


def _token(entry: Record) -> str:
    text = entry["decoded_token"]
    return f"token_id:{entry['token_id']}" if text is None else text


def _logprob(entry: Record) -> float:
    return _LOWEST_LOGPROB if entry["logprob"] is None else max(entry["logprob"], _LOWEST_LOGPROB)
