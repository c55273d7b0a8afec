"""From conversations to prompt text, through the tokenizer's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stepgraph import checks
from stepgraph.inputs import TextPrompt

_IMAGE_PARTS = ("image_url", "image_pil", "image")


def render_chats(
    tokenizer: Any, messages: Any, takes_images: bool, /, **template_options: Any
) -> list[TextPrompt]:
    """`messages` is one conversation, or a list of them."""
    if template_options.get("add_generation_prompt") is None:
        template_options["add_generation_prompt"] = True
    if template_options["add_generation_prompt"] and template_options.get("continue_final_message"):
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    _check_template(template_options.get("chat_template"), tokenizer.chat_template)
    given = checks.listed("messages", messages)
    several = bool(given) and not isinstance(given[0], Mapping | str)
    prompts = []
    for one in given if several else [given]:
        images: list[Any] = []
        conversation = _conversation(one, images if takes_images else None)
        try:
            text = tokenizer.apply_chat_template(conversation, tokenize=False, **template_options)
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template failed: {error}") from error
        prompts.append(
            TextPrompt(prompt=text, multi_modal_data={"image": images} if images else {})
        )
    return prompts


def _check_template(given: Any, own: Any) -> None:
    if given is None:
        if not own:
            raise ValueError(
                "this tokenizer has no chat template; pass chat_template, or use generate"
            )
    elif "{" not in checks.text("chat_template", given) and not (
        isinstance(own, dict) and given in own
    ):
        checks.refuse("chat_template", "the text of a Jinja template", given)


def _conversation(messages: Any, images: list[Any] | None) -> list[dict[str, Any]]:
    """With `images` to collect them in, contents become lists of parts."""
    if not checks.listed("a conversation", messages):
        raise ValueError("a conversation is empty")
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            checks.refuse("a message", "a dict with 'role' and 'content'", message)
        if message.get("content") is None and not message.get("tool_calls"):
            checks.refuse("a message", "a dict with 'content' or 'tool_calls'", message)
    return [_message(images, **message) for message in messages]


def _message(
    images: list[Any] | None, /, content: Any = None, tool_calls: Any = None, **rest: Any
) -> dict[str, Any]:
    calls = [_tool_call(call) for call in checks.listed("tool_calls", tool_calls or [])]
    content = _text(content or "") if images is None else _parts(content or "", images)
    return rest | {"content": content} | ({"tool_calls": calls} if calls else {})


def _tool_call(call: Any) -> Any:
    """OpenAI's clients hold the arguments as JSON text, and templates want them as an object."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except (ValueError, RecursionError):
        checks.refuse("a tool call's arguments", "JSON", function["arguments"])
    return {**call, "function": {**function, "arguments": arguments}}


def _text(content: Any) -> str:
    if isinstance(content, str) or not isinstance(content, Sequence):
        return checks.text("a message's content", content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            checks.refuse("a part of a message", "a dict of type 'text' for this model", part)
    return "\n".join(checks.text("a part's text", part.get("text")) for part in content)


def _parts(content: Any, images: list[Any]) -> list[dict[str, str]]:
    if isinstance(content, str) or not isinstance(content, Sequence):
        return [{"type": "text", "text": _text(content)}]
    parts = []
    for part in content:
        kind = checks.mapping("a part of a message", part).get("type")
        if checks.choice("the type of a part", kind, ("text", *_IMAGE_PARTS)) == "text":
            parts.append({"type": "text", "text": _text([part])})
        else:
            parts.append({"type": "image"})
            images.append(_image(part))
    return parts


def _image(part: Mapping[str, Any]) -> Any:
    """As OpenAI's clients, vLLM and transformers have it."""
    for key in (part["type"], "url", "path"):
        if (image := part.get(key)) is not None:
            return image.get("url") if isinstance(image, Mapping) else image
    checks.refuse("an image's part", f"a dict with {part['type']!r}, 'url' or 'path'", part)
