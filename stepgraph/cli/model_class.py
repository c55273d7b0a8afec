"""`--model-class`: registering a user's own model class from the command line."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from stepgraph.config import EngineConfig


def register_model_class(source: str, config: EngineConfig) -> None:
    """`source` is a Python file or a module, with ":CLASS" unless it calls `register_model`."""
    # Imported here, so that `--help` does not import torch.
    from stepgraph.models import registry
    from stepgraph.models.loading.checkpoint import Checkpoint

    location, separator, class_name = source.rpartition(":")
    if not (separator and class_name.isidentifier()):
        location = source
        class_name = ""
    module = _import(location)
    checkpoint = Checkpoint(config.model, config.revision, config.hub_access)
    fields = checkpoint.config() | config.hf_overrides
    architectures = fields.get("architectures") or []
    if not architectures:
        raise ValueError("--model-class needs `architectures` in config.json or in hf_overrides")

    if class_name:
        if not hasattr(module, class_name):
            raise ValueError(f"--model-class: {location} has no {class_name}")
        try:
            registry.register_model(architectures[0], getattr(module, class_name))
        except TypeError as error:
            raise ValueError(f"--model-class: {error}") from None
    elif registry.registered_models().keys().isdisjoint(architectures):
        raise ValueError(
            f"--model-class: {location} registers no class for {architectures[0]}; "
            f"name one, as in {location}:MyModel"
        )


def _import(location: str) -> ModuleType:
    """A file is imported by its name, which is how workers and the compile cache find it again."""
    if not location.endswith(".py"):
        try:
            return importlib.import_module(location)
        except ImportError as error:
            raise ValueError(f"--model-class: {error}; a file's name must end in .py") from error

    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"--model-class: there is no file {location}")
    if "." in path.stem:
        raise ValueError(f"--model-class: Python cannot import {path.name}; leave out the dots")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that its neighbours hide no package
    module = importlib.import_module(path.stem)
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ValueError(f"--model-class: another module is named {path.stem}; rename {path.name}")
    return module
