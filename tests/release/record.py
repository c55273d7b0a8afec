"""Write interface.json: what a release's docs promise. Run it in a checkout of that release.

python path/to/record.py > path/to/interface.json
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import re
import typing
from importlib import metadata
from pathlib import Path

MODULES = [
    "stepgraph",
    *(
        f"stepgraph.{name}"
        for name in [
            "models",
            "config",
            "inputs",
            "outputs",
            "sampling_params",
            "pooling_params",
            "metrics",
            "logits_processors",
            "proposers",
            "lora.request",
            "lm_eval",
            "ray",
            "trl",
        ]
    ),
]
COMMANDS = ["generate", "explain", "inspect", "cache list", "cache show", "cache clear"]


def parameters_of(function):
    """Each as it is written in a signature, without its annotation. `*` and `/` stand alone."""
    signature = inspect.signature(function)
    written, starred = [], False
    for parameter in signature.parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            written.append("*")
        starred |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            default = ...
        written.append(str(parameter.replace(annotation=parameter.empty, default=default)))
    positional_only = sum(x.kind is x.POSITIONAL_ONLY for x in signature.parameters.values())
    if positional_only:
        written.insert(positional_only, "/")
    return ", ".join(written).replace("Ellipsis", "...")


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    return list(kind.__annotations__) if issubclass(kind, tuple | dict) else []


def fields_taken_by(function):
    """The fields of the project's own classes among a function's arguments, as dotted paths."""

    def paths(prefix, annotation):
        for kind in typing.get_args(annotation) or [annotation]:
            if isinstance(kind, type) and kind.__module__.startswith("stepgraph"):
                hints = typing.get_type_hints(kind)
                for name in fields_of(kind):
                    yield f"{prefix}.{name}"
                    yield from paths(f"{prefix}.{name}", hints[name])

    hints = typing.get_type_hints(function)
    return [x for name in inspect.signature(function).parameters for x in paths(name, hints[name])]


def flags_of(command):
    main = metadata.entry_points(group="console_scripts")["stepgraph"].load()

    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown.getvalue())))


def documented_words():
    pages = [x for x in Path("docs").glob("*.md") if x.stem not in ("architecture", "performance")]
    prose = "".join(x.read_text() for x in [Path("README.md"), *pages])
    code = re.findall(r"```.*?```|`[^`\n]+`", prose, re.DOTALL)
    code += [x.read_text() for x in Path("examples").glob("*.py")]
    return set(re.findall(r"\w+", " ".join(code)))


def describe(value, words):
    if not isinstance(value, type):
        return {"call": parameters_of(value)} if inspect.isfunction(value) else {}
    described = {"fields": fields_of(value), "methods": {}}
    if not issubclass(value, enum.Enum | dict) and value.__name__ != "Logprobs":  # only read
        described["call"] = parameters_of(value)
    for base in value.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("stepgraph") else ():
            if name in words and name[0] != "_" and name not in described["fields"]:
                if inspect.isfunction(member):
                    described["methods"].setdefault(name, parameters_of(member))
                else:
                    described["fields"].append(name)
    return {key: x for key, x in described.items() if x}


def record():
    import stepgraph
    from stepgraph.config import EngineConfig

    words, modules, names, seen = documented_words(), {}, {}, set()
    for module in map(importlib.import_module, MODULES):
        modules[module.__name__] = module.__all__
        for name in module.__all__:
            if id(value := getattr(module, name)) not in seen:
                seen.add(id(value))
                names[f"{module.__name__}.{name}"] = describe(value, words)
    operations = {
        name: {"call": parameters_of(function), "takes": fields_taken_by(function)}
        for name, function in vars(stepgraph.Platform()).items()
        if callable(function)
    }
    return {
        "modules": modules,
        "names": names,
        "LLM arguments": [name for name in fields_of(EngineConfig) if name in words],
        "platform operations": operations,
        "counters": fields_of(type(stepgraph.compilation_counter)),
        "commands": {command: flags_of(command) for command in COMMANDS},
    }


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
