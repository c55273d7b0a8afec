"""`stepgraph serve`, with the flags of `vllm serve`."""

import argparse
import dataclasses
import os
from typing import Any

from stepgraph.cli.extras import needing_extra
from stepgraph.cli.model_class import register_model_class
from stepgraph.config import checks
from stepgraph.config.flags import json_object, json_value
from stepgraph.engine_args import AsyncEngineArgs
from stepgraph.server.settings import ServerSettings

_ALWAYS_ON = (
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--exclude-tools-when-tool-choice-none",
    "--disable-fastapi-docs",
)
_LOG_LEVELS = ["critical", "error", "warning", "info", "debug", "trace"]


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("serve", help="serve OpenAI's API over HTTP", allow_abbrev=False)
    parser.add_argument(
        "model_tag", nargs="?", metavar="MODEL", help="a Hugging Face name or a folder"
    )
    _add_listening_options(parser.add_argument_group("listening"))
    _add_model_options(parser.add_argument_group("model"))
    _add_permissions(parser.add_argument_group("what requests may do"))
    for flag in _ALWAYS_ON:
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    AsyncEngineArgs.add_cli_args(parser)
    parser.set_defaults(run=_serve)


def _add_listening_options(group: Any) -> None:
    add = group.add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 for other machines (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--uds", metavar="PATH", help="a Unix socket, in place of the host and the port")
    add("--api-key", nargs="+", metavar="KEY", help="one or several (default: $VLLM_API_KEY)")
    add("--ssl-keyfile", metavar="FILE")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS")
    add(
        "--allowed-origins",
        type=json_value,
        default=[],
        metavar="JSON",
        help="the web pages that may call, as a list; '[\"*\"]' for all (default: none)",
    )
    add("--root-path", default="", metavar="PATH", help="the prefix that a proxy adds")
    add(
        "--max-queued-seqs",
        type=int,
        default=16384,
        metavar="N",
        help="running and waiting sequences, past which comes a 503 (default: %(default)s)",
    )
    add(
        "--shutdown-timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long requests may go on after SIGTERM (default: %(default)g)",
    )
    add("--uvicorn-log-level", choices=_LOG_LEVELS, default="info")
    add("--disable-uvicorn-access-log", action="store_true", help="log no line for each request")


def _add_model_options(group: Any) -> None:
    add = group.add_argument
    add("--served-model-name", nargs="+", default=[], metavar="NAME", help="(default: MODEL)")
    add("--model-class", metavar="FILE[:CLASS]", help="your own class, from a file or a module")
    add(
        "--lora-modules",
        type=_lora_module,
        nargs="+",
        default=[],
        metavar="NAME=PATH",
        help="adapters, which a request names as its model",
    )
    add("--chat-template-content-format", choices=["auto", "string", "openai"], default="auto")
    add("--default-chat-template-kwargs", type=json_object, default={}, metavar="JSON")
    add("--return-tokens-as-token-ids", action="store_true", help="in logprobs, as token_id:N")


def _add_permissions(group: Any) -> None:
    add = group.add_argument
    add("--trust-request-chat-template", action="store_true", help="supply a chat template")
    add("--allowed-local-media-path", metavar="FOLDER", help="name image files in this folder")
    add(
        "--allowed-media-domains",
        nargs="+",
        default=[],
        metavar="HOST",
        help="name images on these hosts",
    )
    add(
        "--allow-runtime-lora-updating",
        action="store_true",
        default=_is_set("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        help="load and unload adapters (or set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)",
    )
    add(
        "--dev-mode",
        action="store_true",
        default=_is_set("VLLM_SERVER_DEV_MODE"),
        help="pause, sleep and call workers (or set VLLM_SERVER_DEV_MODE=1)",
    )


def _serve(args: argparse.Namespace) -> int:
    if bool(args.model_tag) == bool(args.model):
        raise ValueError("name the model once, as MODEL or with --model")
    args.model = args.model or args.model_tag
    settings = _settings(args)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    for name in vars(settings).keys() & vars(engine_args).keys():  # the engine has no use for them
        setattr(engine_args, name, None)
    if settings.lora_modules and not args.enable_lora:
        raise ValueError("--lora-modules needs --enable-lora")
    config = engine_args.create_engine_config()
    with needing_extra("serve"):
        from stepgraph.server.run import serve
    if args.model_class:
        register_model_class(args.model_class, config)
    return serve(config, settings)


def _settings(args: argparse.Namespace) -> ServerSettings:
    if args.api_key is None:
        args.api_key = [key] if (key := os.environ.get("VLLM_API_KEY")) else []
    if not all(args.api_key):  # as from a variable that is not set
        raise ValueError("--api-key is empty")
    for origin in checks.listed("--allowed-origins", args.allowed_origins):
        checks.text("an entry of --allowed-origins", origin)
    checks.integer("--port", args.port, 0, 65535)
    checks.integer("--max-queued-seqs", args.max_queued_seqs, 1)
    checks.number("--shutdown-timeout", args.shutdown_timeout, 0)
    if args.ssl_keyfile and not args.ssl_certfile:
        raise ValueError("--ssl-keyfile needs --ssl-certfile")
    if (folder := args.allowed_local_media_path) and not os.path.isdir(os.path.expanduser(folder)):
        checks.refuse("--allowed-local-media-path", "a folder", folder)
    return ServerSettings(
        **{x.name: getattr(args, x.name) for x in dataclasses.fields(ServerSettings)}
    )


def _lora_module(text: str) -> tuple[str, str]:
    """NAME=PATH, or vLLM's JSON object with "name" and "path"."""
    if text.lstrip().startswith("{"):
        given = json_object(text)
        name = given.get("name")
        path = given.get("path")
    else:
        name, _, path = text.partition("=")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, not {text!r}")
    return name, path


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")
