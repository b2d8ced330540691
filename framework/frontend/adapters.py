"""The names of the LoRA adapters. A request reaches the ranks only with an id that they hold."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from framework.control import LoadAdapter, Operation, UnloadAdapter
from framework.frontend.errors import CallError, RequestError, shown
from framework.frontend.model import ServedModel
from framework.frontend.request import Params

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LONGEST_NAME = 256


class _Loaded(NamedTuple):
    id: int
    folder: str


class Adapters:
    def __init__(
        self,
        model: ServedModel,
        control: Callable[[Operation], Awaitable[object]],
        in_use: Callable[[int], bool],
    ) -> None:
        self._model, self._control, self._in_use = model, control, in_use
        self._names = (model.name, *model.aliases)
        self._ids = itertools.count(1)
        at_start = model.adapters or {}
        self._loaded = {name: _Loaded(next(self._ids), path) for name, path in at_start.items()}
        for name in self._loaded.keys() & set(self._names):
            logger.warning("model=%s means the base model; ask for that adapter by lora_path", name)
        self._loading: set[str] = set()
        self._unloading: set[asyncio.Task[None]] = set()

    @property
    def folders(self) -> dict[str, str]:
        return {name: adapter.folder for name, adapter in self._loaded.items()}

    def named_by(self, model: object) -> str | None:
        """The adapter that a `model` field names, alone or as SGLang's `base:adapter`."""
        if not isinstance(model, str) or model in self._names:
            return None
        names = (model, *(model.removeprefix(f"{base}:") for base in (*self._names, "default")))
        return next((name for name in names if name in self._loaded), None)

    def choose(self, model: str | None, lora_path: str | None = None) -> str | None:
        """An adapter's name, or None for the base model."""
        name = self.named_by(model)
        if model and not name and model not in (*self._names, "default"):  # as SGLang's clients ask
            served = ", ".join(map(repr, [*self._names, *self._loaded][:8]))
            raise RequestError("model", f"{shown(model)} is not served here; use {served}", 404)
        if not lora_path:
            return name
        self._check_loaded("lora_path", lora_path)
        if name and name != lora_path:
            raise RequestError("lora_path", f"names another adapter than model={shown(model)}")
        return lora_path

    def id_for(self, params: Params) -> int:
        name = self.choose(params.model, params.lora_path)
        return self._loaded[name].id if name else 0

    async def load(self, name: str, folder: str) -> None:
        self._check_on("lora_path")
        if not 0 < len(name) <= _LONGEST_NAME:
            raise RequestError("lora_name", f"must have 1 to {_LONGEST_NAME} characters")
        if name in (*self._names, "default"):
            raise RequestError("lora_name", f"{shown(name)} means the base model; use another")
        if name in self._loaded or name in self._loading:
            raise RequestError("lora_name", f"{shown(name)} is loaded already; unload it first")
        if not os.path.isdir(folder):
            raise RequestError("lora_path", f"{shown(folder)} is not a folder on the server")
        adapter = _Loaded(next(self._ids), os.path.abspath(folder))
        self._loading.add(name)
        try:
            await self._control(LoadAdapter(*adapter))
            self._loaded[name] = adapter
        except CallError:
            await self._drop(adapter.id)  # other ranks may have taken it
            raise
        finally:
            self._loading.remove(name)

    def unload(self, name: str) -> None:
        """The name is free at once. The ranks keep the adapter until its requests have ended."""
        self._check_loaded("lora_name", name)
        task = asyncio.create_task(self._drop(self._loaded.pop(name).id))
        self._unloading.add(task)
        task.add_done_callback(self._unloading.remove)

    async def _drop(self, adapter: int) -> None:
        while self._in_use(adapter):
            await asyncio.sleep(_POLL_SECONDS)
        with contextlib.suppress(CallError):  # the engine has stopped
            await self._control(UnloadAdapter(adapter))

    def _check_on(self, field: str) -> None:
        if self._model.adapters is None:
            problem = "adapters are off; start with lora=triton, or lora=torch on the CPU"
            raise RequestError(field, problem)

    def _check_loaded(self, field: str, name: str) -> None:
        self._check_on(field)
        if name not in self._loaded:
            loaded = ", ".join(map(repr, list(self._loaded)[:8])) or "none"
            raise RequestError(field, f"{shown(name)} is not a loaded adapter; loaded: {loaded}")
