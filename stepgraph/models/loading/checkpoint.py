"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors
import torch
from torch import Tensor

_WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_INDEX = ".index.json"


class Checkpoint:
    """Finds and reads a model's files."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        folder = Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise ValueError(f"{name!r} is a file; pass the folder that holds config.json")
        if self.folder and revision:
            raise ValueError(f"revision={revision!r} is for hub models, and {name!r} is a folder")
        if not self.folder:
            from stepgraph.models.loading.hub import (
                HubRepository,  # a folder does not pay this import
            )

            self._hub = HubRepository(name, revision)

    def find(self, filename: str, required_offline: bool = True) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has none.

        A file that cannot be fetched is an error. Only without `required_offline`, and without a
        connection, does a file that the cache knows nothing about count as absent.
        """
        if not self.folder:
            return self._hub.find(filename, required_offline)
        path = self.folder / filename
        if path.is_symlink() and not path.exists():
            raise ValueError(f"{path} is a broken link; download or copy the file again")
        return path if path.is_file() else None

    def read_json(self, filename: str, kind: type = dict) -> Any:
        path = self.find(filename)
        if path is None:
            return None
        try:
            # From bytes, BOMs and UTF-16 are detected.
            fields = json.loads(path.read_bytes(), object_hook=_decode_float)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, kind):
            raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
        return fields

    def config(self) -> dict[str, Any]:
        fields = self.read_json("config.json")
        if fields is None and not self.folder:
            raise ValueError(
                f"{self.name!r} is not a folder here, and has no config.json on the Hugging Face "
                "Hub. Check the name and the revision"
            )
        if fields is None:
            raise ValueError(f"{self.name!r} has no config.json; pass a transformers checkpoint")
        if fields.get("configuration_files"):
            raise ValueError(
                "configuration_files in config.json, which picks a config by the version of "
                "transformers, is not supported; save the right one as config.json"
            )
        return fields

    def has_adapter(self) -> bool:
        """transformers asks the hub for this file only if peft is installed."""
        return self.find("adapter_config.json", required_offline=False) is not None

    def weight_files(self, load_format: str) -> list[Path]:
        return self._weights(load_format)[0]

    def tensors(self, load_format: str) -> Iterator[tuple[str, Tensor]]:
        """Of a tensor that several shards hold, the one that the index names."""
        paths, indexed = self._weights(load_format)
        found = set()
        misplaced = {}
        for path in paths:
            for name, tensor in read_weights(path):
                if indexed.get(name, path) == path:
                    found.add(name)
                    yield name, tensor
                else:
                    misplaced[name] = tensor
        # Like transformers, take a tensor from any shard if the index is wrong about it.
        yield from ((name, tensor) for name, tensor in misplaced.items() if name not in found)

    def _weights(self, load_format: str) -> tuple[list[Path], dict[str, Path]]:
        """The files, and the file of each tensor if there is an index."""
        wanted = [name for kind, name in _WEIGHT_FILES.items() if load_format in ("auto", kind)]
        candidates = [name + ending for name in wanted for ending in ("", _INDEX)]
        if named := (self.read_json("config.json") or {}).get("transformers_weights"):
            wanted = candidates = [_inner_path("transformers_weights in config.json", named)]
        # Offline, whichever form of the weights was cached will do. If none was, the second
        # round says which file could not be fetched.
        for required_offline in (False, True):
            for filename in candidates:
                if path := self.find(filename, required_offline):
                    return self._shards(filename) if filename.endswith(_INDEX) else ([path], {})
        raise ValueError(
            f"{self.name!r} has no {' or '.join(wanted)}, whole or sharded; "
            'to run on random weights, pass load_format="dummy"'
        )

    def _shards(self, index: str) -> tuple[list[Path], dict[str, Path]]:
        weight_map = self.read_json(index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise ValueError(f"{index} of {self.name!r} has no weight_map; download it again")
        shards = {}
        for filename in sorted(set(map(str, weight_map.values()))):
            path = self.find(_inner_path(f"a shard in {index}", filename))
            if path is None:
                raise ValueError(
                    f"{self.name!r} lacks its shard {filename}; download or copy it again"
                )
            shards[filename] = path
        return list(shards.values()), {name: shards[str(x)] for name, x in weight_map.items()}


def _inner_path(what: str, filename: Any) -> str:
    path = PurePosixPath(str(filename))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{what} must be a file of the checkpoint, not {filename!r}")
    return str(path)


def _decode_float(fields: dict[str, Any]) -> Any:
    """transformers writes the floats that JSON lacks as `{"__float__": "Infinity"}`."""
    if len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(fields["__float__"])
    return fields


def read_weights(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The file's tensors, mapped rather than read, so that they go straight to the device."""
    try:
        if path.suffix == ".safetensors":
            with safetensors.safe_open(path, framework="pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
        else:
            with path.open("rb") as head:
                zipped = head.read(2) == b"PK"  # files from before torch 1.6 cannot be mapped
            yield from torch.load(path, "cpu", weights_only=True, mmap=zipped).items()
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged or holds more than tensors, and was not run; download it again, "
            "or convert it to safetensors"
        ) from error
    except (safetensors.SafetensorError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(
            f"{path} is cut off or damaged ({error}); download or copy it again"
        ) from error
