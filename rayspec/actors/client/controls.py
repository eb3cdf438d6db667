"""A client's side of pausing an engine, and of changing its weights and its adapters."""

import functools
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.watchdog import await_restart
from rayspec.cluster.calls import WorkerLost, result
from rayspec.errors import ConfigError, EngineError, RequestError
from rayspec.planning.model_state import unknown_adapter

logger = logging.getLogger("rayspec")

PAUSE_MODES = ("wait", "abort", "keep")

_ATTEMPTS = 5  # of a call whose router dies


class Controls:
    """Checks and stores new weights and adapters, so that wrong ones reach no replica, and then calls the router."""

    def __init__(self, handle: EngineHandle) -> None:
        self._handle = handle
        self._adapters: dict[str, str] = {}  # as the router last reported them

    def pause(self, mode: str) -> None:
        if mode not in PAUSE_MODES:
            raise ConfigError(f"The mode of a pause is wait, abort or keep (got {mode!r:.60}).")
        self._call("change", "pause", mode)

    def resume(self) -> None:
        self._call("change", "resume")

    def set_asleep(self, asleep: bool) -> None:
        self._call("change", "set_asleep", asleep)

    def update_weights(self, source: Any, model: str, version: int | None) -> int:
        from rayspec.models.loading.updates import Update, require_native

        target, draft = self._handle.topology.target, self._handle.topology.draft
        uses_mtp = bool(draft and draft.spec.target and draft.spec.source == target.spec.source)
        if model not in ("target", "draft"):
            raise ConfigError(f"The model to update is target or draft (got {model!r:.60}).")
        if version is not None and not (type(version) is int and 0 <= version < 2**63):
            raise ConfigError(f"A version is a whole number from 0 (got {version!r:.60}).")
        if (plan := target if model == "target" else draft) is None:
            raise ConfigError("This engine drafts without a model, so it has none to update. Name one in draft.model.")
        if model == "draft" and uses_mtp:
            raise ConfigError('An MTP head is part of the target. Give its mtp.* tensors with model="target".')
        require_native(plan.spec, "updates of their weights")
        update, change = Update(plan.spec, self._handle.manifests[model], uses_mtp), uuid.uuid4().hex
        files = self._store(change, functools.partial(update.files, source))
        return self._call("change", "update", model, files, update.is_whole, version, change)

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        from safetensors.torch import save_file

        from rayspec.models.loading.updates import require_native
        from rayspec.models.lora.peft import PeftAdapter

        handle = self._handle
        if not (isinstance(name, str) and name and name.isprintable()) or name == handle.model:
            raise ConfigError(f"An adapter needs a printable name that is not the target's (got {name!r:.200}).")
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"An adapter is a folder or a hub name (got a {type(source).__name__}). Save it first.")
        require_native(handle.topology.target.spec, "LoRA adapters")
        factors = PeftAdapter(os.fspath(source)).factors(handle.manifests["target"].matrices, handle.model)

        def written(folder: Path) -> Iterator[Path]:
            save_file(factors, path := folder / "adapter.safetensors")
            yield path

        change = uuid.uuid4().hex
        (file,) = self._store(change, written)
        self._call("change", "set_adapter", name, file, change)

    def remove_adapter(self, name: str) -> None:
        self._call("change", "set_adapter", name, None, uuid.uuid4().hex)
        self._adapters = {}

    def adapters(self) -> dict[str, str]:
        """The digest of each adapter, by its name."""
        adapters = self._adapters = self._call("adapters")
        return adapters

    def has_adapter(self, name: str) -> bool:
        return name in self._adapters or name in self.adapters()

    def require_adapter(self, name: str | None) -> None:
        if name is not None and not self.has_adapter(name):
            raise RequestError(f"lora: {unknown_adapter(name, self._adapters)}")

    def _store(self, change: str, files: Callable[[Path], Iterable[Path]]) -> list[str]:
        self._call("pid")  # raises if the engine has been shut down, after which nothing would delete the files
        return self._handle.store.put(change, files)

    def _call(self, method: str, *arguments: object) -> Any:
        """Call the router, and again if it is restarted meanwhile."""
        router, timeouts = self._handle.actor, self._handle.timeouts
        seconds = timeouts.pause + 2 * (timeouts.load + timeouts.job) if method == "change" else timeouts.stall
        deadline = time.monotonic() + seconds
        for _ in range(_ATTEMPTS):
            try:
                return result(getattr(router, method).remote(*arguments), seconds, "changing the engine")
            except WorkerLost:
                if time.monotonic() > deadline:
                    raise
                logger.info("The router did not answer, so this call will be repeated.", exc_info=True)
            await_restart(router, timeouts)
        raise EngineError(f"The engine's router failed {_ATTEMPTS} times during this call. See Ray's logs.")
