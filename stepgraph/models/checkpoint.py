"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

_WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        folder = Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise ValueError(f"{name!r} is a file; pass the folder that holds config.json")
        if self.folder and revision:
            raise ValueError(f"revision={revision!r} is for hub models, and {name!r} is a folder")

    def find(self, filename: str) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has none."""
        if self.folder:
            return path if (path := self.folder / filename).is_file() else None

        from huggingface_hub import errors, hf_hub_download  # a folder does not pay this import

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except (errors.EntryNotFoundError, OSError, errors.HFValidationError) as error:
            absent = isinstance(error, errors.EntryNotFoundError)
            if absent and filename != "config.json":
                return None
            raise ValueError(
                f"cannot get {filename} of {self.name!r}: it is not a folder here, and the Hugging "
                f"Face Hub did not serve it ({str(error).strip().splitlines()[0]}). Check the name "
                "and the revision; for a private or gated model, run `hf auth login`"
            ) from error

    def read_json(self, filename: str, kind: type = dict) -> Any:
        path = self.find(filename)
        if path is None:
            return None
        try:
            fields = json.loads(path.read_bytes())  # from bytes, BOMs and UTF-16 are detected
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, kind):
            raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
        return fields

    def config(self) -> dict[str, Any]:
        fields = self.read_json("config.json")
        if fields is None:
            raise ValueError(f"{self.name!r} has no config.json; pass a transformers checkpoint")
        return fields

    def weight_files(self, load_format: str) -> list[Path]:
        wanted = [name for kind, name in _WEIGHT_FILES.items() if load_format in ("auto", kind)]
        for filename in wanted:
            if path := self.find(filename):
                return [path]
            if index := self.read_json(f"{filename}.index.json"):
                return [self._shard(name) for name in sorted({*index["weight_map"].values()})]
        raise ValueError(
            f"{self.name!r} has no {' or '.join(wanted)}, whole or sharded; "
            'to run on random weights, pass load_format="dummy"'
        )

    def _shard(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise ValueError(f"{self.name!r} lacks its shard {filename}; download or copy it again")
        return path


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
