"""A model's files, in a folder or on the Hugging Face Hub."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor

from stepgraph.config.hub import DEFAULT_ACCESS, HubAccess
from stepgraph.models.loading.weight_files import read_weights

_WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}
_AUTOGPTQ_SUFFIXES = {"safetensors": (".safetensors",), "pt": (".bin", ".pt")}
_INDEX_SUFFIX = ".index.json"


class Checkpoint:
    """Finds and reads the files of one model, in a local folder or through the hub's cache."""

    def __init__(
        self, name: str, revision: str | None = None, access: HubAccess = DEFAULT_ACCESS
    ) -> None:
        self.name = name
        self.revision = revision
        self.access = access
        folder = Path(name).expanduser()
        self.folder = folder if folder.is_dir() else None
        if folder.is_file():
            raise ValueError(f"{name!r} is a file; pass the folder that holds config.json")
        if self.folder and revision:
            raise ValueError(f"revision={revision!r} is for hub models, and {name!r} is a folder")
        if not self.folder:
            # Imported here, so that a local folder does not pay for importing huggingface_hub.
            from stepgraph.models.loading.hub import HubRepository

            self._hub = HubRepository(name, revision, access)

    def find(self, filename: str, required_offline: bool = True) -> Path | None:
        """The file on this machine, downloaded if need be; None if the checkpoint has none.

        A file that cannot be fetched is an error. The exception is `required_offline=False`:
        offline, a file that the cache knows nothing about then counts as absent.
        """
        if not self.folder:
            return self._hub.find(filename, required_offline)
        path = self.folder / filename
        if path.is_symlink() and not path.exists():
            raise ValueError(f"{path} is a broken link; download or copy the file again")
        return path if path.is_file() else None

    def download(self, is_wanted: Callable[[str], bool]) -> Path:
        """A folder with the files whose names are wanted, and those that `find` has found."""
        return self.folder or self._hub.download(is_wanted)

    def read_json(self, filename: str, kind: type = dict, required_offline: bool = True) -> Any:
        """The parsed file, which must be a `kind`, or None if the checkpoint has none."""
        path = self.find(filename, required_offline)
        if path is None:
            return None
        try:
            # Given bytes, json detects a BOM and UTF-16.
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
        """Whether it holds a PEFT adapter. A cache that transformers filled may not know."""
        return self.find("adapter_config.json", required_offline=False) is not None

    def weight_files(self, load_format: str) -> list[Path]:
        paths, _ = self._find_weight_files(load_format)
        return paths

    def tensors(self, load_format: str) -> Iterator[tuple[str, Tensor]]:
        """Each tensor by name. If several shard files hold one, the index says which counts."""
        paths, file_of_tensor = self._find_weight_files(load_format)
        found = set()
        misplaced = {}
        for path in paths:
            for name, tensor in read_weights(path):
                if file_of_tensor.get(name, path) == path:
                    found.add(name)
                    yield name, tensor
                else:
                    misplaced[name] = tensor
        # Like transformers, take a tensor from any shard if the index is wrong about it.
        for name, tensor in misplaced.items():
            if name not in found:
                yield name, tensor

    def _find_weight_files(self, load_format: str) -> tuple[list[Path], dict[str, Path]]:
        """The files, and the file of each tensor if there is an index."""
        wanted = [name for kind, name in _WEIGHT_FILES.items() if load_format in ("auto", kind)]
        config = self.read_json("config.json") or {}
        if named := config.get("transformers_weights"):
            wanted = [_checked_relative_path("transformers_weights in config.json", named)]
        # Offline, whichever form of the weights was cached will do. If none was, the second
        # round says which file could not be fetched.
        for required_offline in (False, True):
            gptq_names = self._autogptq_names(config, load_format, required_offline)
            candidates = wanted if named else _whole_or_sharded(itertools.chain(wanted, gptq_names))
            for filename in candidates:
                path = self.find(filename, required_offline)
                if path is None:
                    continue
                if filename.endswith(_INDEX_SUFFIX):
                    return self._find_shard_files(filename)
                if config.get("quantization_config") and self._is_one_of_shards(filename):
                    return self._find_shard_files(filename + _INDEX_SUFFIX)
                return [path], {}
        raise ValueError(
            f"{self.name!r} has no {' or '.join(wanted)}, whole or sharded; "
            'to run on random weights, pass load_format="dummy"'
        )

    def _is_one_of_shards(self, filename: str) -> bool:
        """AutoRound saves an MTP head beside model.safetensors, and lists both in an index.

        An index that does not list the file is left over from an earlier save.
        """
        index = self.read_json(filename + _INDEX_SUFFIX, required_offline=False) or {}
        weight_map = index.get("weight_map")
        return isinstance(weight_map, dict) and filename in weight_map.values()

    def _autogptq_names(
        self, config: dict[str, Any], load_format: str, required_offline: bool
    ) -> Iterator[str]:
        """Such as gptq_model-4bit-128g.safetensors. Nothing is fetched until a name is needed."""
        fields = config.get("quantization_config")
        if not isinstance(fields, dict) or fields.get("quant_method") != "gptq":
            fields = {}
        file_fields = self.read_json("quantize_config.json", required_offline=required_offline)
        fields = fields | (file_fields or {})
        base_names = []
        if stated := fields.get("model_file_base_name"):
            base_names.append(_checked_relative_path("model_file_base_name", stated))
        if "bits" in fields:
            base_names.append(f"gptq_model-{fields['bits']}bit-{fields.get('group_size', -1)}g")
        for kind, suffixes in _AUTOGPTQ_SUFFIXES.items():
            if load_format in ("auto", kind):
                yield from (name + suffix for name in base_names for suffix in suffixes)

    def _find_shard_files(self, index: str) -> tuple[list[Path], dict[str, Path]]:
        weight_map = self.read_json(index).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise ValueError(f"{index} of {self.name!r} has no weight_map; download it again")
        shards = {}
        for filename in sorted(set(map(str, weight_map.values()))):
            path = self.find(_checked_relative_path(f"a shard in {index}", filename))
            if path is None:
                raise ValueError(
                    f"{self.name!r} lacks its shard {filename}; download or copy it again"
                )
            shards[filename] = path
        file_of_tensor = {name: shards[str(filename)] for name, filename in weight_map.items()}
        return list(shards.values()), file_of_tensor


def _whole_or_sharded(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield name
        yield name + _INDEX_SUFFIX


def _checked_relative_path(what: str, filename: Any) -> str:
    path = PurePosixPath(str(filename))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{what} must be a file of the checkpoint, not {filename!r}")
    return str(path)


def _decode_float(fields: dict[str, Any]) -> Any:
    """transformers writes the floats that JSON lacks as `{"__float__": "Infinity"}`."""
    if len(fields) == 1 and fields.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(fields["__float__"])
    return fields
