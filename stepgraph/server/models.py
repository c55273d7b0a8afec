"""The names that a request's `model` can have: the model's own, and its adapters'."""

import asyncio
import itertools
import time
from typing import Any, NamedTuple

from stepgraph.async_llm import AsyncLLM
from stepgraph.config import checks
from stepgraph.lora.request import LoRARequest
from stepgraph.server.errors import ApiError


class ServedModel(NamedTuple):
    name: str
    lora: LoRARequest | None


class ServedModels:
    """Owns the adapters by name."""

    def __init__(self, engine: AsyncLLM, names: list[str]) -> None:
        self._engine = engine
        self.names = names or [engine.model_config.model]
        self._adapters: dict[str, LoRARequest] = {}
        self._loading = asyncio.Lock()
        self._lora_ids = itertools.count(1)
        self._created = int(time.time())

    def find(self, name: Any) -> ServedModel:
        """Without a name, the model itself."""
        name = self.names[0] if name is None else checks.text("model", name)
        if name not in self.names and name not in self._adapters:
            hint = checks.nearest(name[:200], [*self.names, *self._adapters])
            raise ApiError(404, f"the model {name[:200]!r} does not exist; {hint}", "model")
        return ServedModel(name, self._adapters.get(name))

    async def load(self, name: str, path: str, replaces: bool = False) -> None:
        if name in self.names or not name:
            checks.refuse("lora_name", "a name other than the model's", name)
        async with self._loading:  # or two requests could both find the name free
            if name in self._adapters and not replaces:
                raise ValueError(f"the lora_name {name!r} is in use; load_inplace replaces it")
            lora = LoRARequest(name, next(self._lora_ids), path)
            try:
                await self._engine.add_lora(lora)
            except ValueError as error:
                raise ValueError(f"lora_path: {error}") from None
            replaced = self._adapters.get(name)
            self._adapters[name] = lora  # first, so that no request finds the name missing
            if replaced:
                await self._engine.remove_lora(replaced.lora_int_id)

    async def unload(self, name: str) -> None:
        if name not in self._adapters:
            raise ApiError(404, f"no adapter has the lora_name {name[:200]!r}", "lora_name")
        await self._engine.remove_lora(self._adapters.pop(name).lora_int_id)

    def describe(self) -> list[dict[str, Any]]:
        config = self._engine.model_config
        origins: list[tuple[str, Any, str | None]] = [
            (name, config.model, None) for name in self.names
        ]
        origins += [(name, x.lora_path, self.names[0]) for name, x in self._adapters.items()]
        return [
            {
                "id": name,
                "object": "model",
                "created": self._created,
                "owned_by": "stepgraph",
                "root": root,
                "parent": parent,
                "max_model_len": config.max_model_len,
            }
            for name, root, parent in origins
        ]
