"""A client's side of pausing an engine, of changing its weights and adapters, and of adding and removing replicas."""

import functools
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from rayspec.actors.client.engine_handle import EngineHandle
from rayspec.actors.client.watchdog import await_restart
from rayspec.actors.router.actor import Router
from rayspec.actors.router.messages import AdapterUpdate, WeightUpdate
from rayspec.cluster.calls import Call, WorkerLost, remote, result
from rayspec.errors import ConfigError, EngineError, RequestError
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.model_state import unknown_adapter

logger = logging.getLogger("rayspec")

PAUSE_MODES = ("wait", "abort", "keep")

# A call is given up after the router has died this many times during it.
_MAX_ATTEMPTS = 5
_REMOVE_REPLICA_SECONDS = 60

Result = TypeVar("Result")


class Controls:
    """Checks and stores new weights and adapters, so that wrong ones reach no replica, and then calls the router."""

    def __init__(self, handle: EngineHandle) -> None:
        self._handle = handle
        self._router = handle.actor
        # These are the adapters' digests, as the router last reported them.
        self._adapters: dict[str, str] = {}

    def pause(self, mode: str) -> None:
        if mode not in PAUSE_MODES:
            raise ConfigError(f"The mode of a pause is wait, abort or keep (got {mode!r:.60}).")
        self._change(lambda: remote(self._router, Router.pause, mode))

    def resume(self) -> None:
        self._change(lambda: remote(self._router, Router.resume))

    def set_asleep(self, asleep: bool) -> None:
        self._change(lambda: remote(self._router, Router.set_asleep, asleep))

    def update_weights(self, source: Any, model: str, version: int | None) -> int:
        """Load a folder or named tensors into the target or the draft model, and return the weights' new version."""
        from rayspec.models.loading.updates import Update, require_native, require_updatable

        if model not in ("target", "draft"):
            raise ConfigError(f"The model to update is target or draft (got {model!r:.60}).")
        if version is not None and not (type(version) is int and 0 <= version < 2**63):
            raise ConfigError(f"A version is a whole number from 0 (got {version!r:.60}).")
        spec = self._plan_of(model).spec
        require_native(spec, "updates of their weights")
        require_updatable(spec)

        checked = Update(spec, self._handle.manifests[model], self._drafts_with_mtp)
        change_id = uuid.uuid4().hex
        files = self._store(change_id, functools.partial(checked.files, source))
        update = WeightUpdate(change_id, model, files, checked.is_whole, version)
        return self._change(lambda: remote(self._router, Router.update_weights, update))

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        from safetensors.torch import save_file

        from rayspec.models.loading.updates import require_native
        from rayspec.models.lora.peft import PeftAdapter

        handle = self._handle
        is_printable = isinstance(name, str) and name != "" and name.isprintable()
        if not is_printable or name == handle.model:
            raise ConfigError(f"An adapter needs a printable name that is not the target's (got {name!r:.200}).")
        if not isinstance(source, str | os.PathLike):
            raise ConfigError(f"An adapter is a folder or a hub name (got a {type(source).__name__}). Save it first.")
        require_native(handle.topology.target.spec, "LoRA adapters")
        factors = PeftAdapter(os.fspath(source)).factors(handle.manifests["target"].matrices, handle.model)

        def write_file(folder: Path) -> Iterator[Path]:
            path = folder / "adapter.safetensors"
            save_file(factors, path)
            yield path

        change_id = uuid.uuid4().hex
        (file,) = self._store(change_id, write_file)
        update = AdapterUpdate(change_id, name, file)
        self._change(lambda: remote(self._router, Router.update_adapter, update))

    def remove_adapter(self, name: str) -> None:
        update = AdapterUpdate(change_id=uuid.uuid4().hex, name=name, file=None)
        self._change(lambda: remote(self._router, Router.update_adapter, update))
        self._adapters = {}

    def adapters(self) -> dict[str, str]:
        """Return the digest of each adapter, by the adapter's name."""
        adapters = self._call(lambda: remote(self._router, Router.adapters), self._handle.timeouts.stall)
        self._adapters = adapters
        return adapters

    def has_adapter(self, name: str) -> bool:
        return name in self._adapters or name in self.adapters()

    def require_adapter(self, name: str | None) -> None:
        if name is not None and not self.has_adapter(name):
            raise RequestError(f"lora: {unknown_adapter(name, self._adapters)}")

    def add_replica(self) -> int:
        """Start one more replica, and return its id once it is up."""
        timeouts = self._handle.timeouts
        seconds = 2 * (timeouts.placement + timeouts.job) + timeouts.load
        replica = result(remote(self._router, Router.add_replica), seconds, "adding a replica")
        for warning in replica.warnings:
            logger.warning("Replica %d: %s", replica.id, warning)
        return replica.id

    def remove_replica(self, replica_id: int | None) -> int:
        call = remote(self._router, Router.remove_replica, replica_id)
        return result(call, _REMOVE_REPLICA_SECONDS, "removing a replica")

    @property
    def _drafts_with_mtp(self) -> bool:
        """Whether the drafter is a head that is stored in the target's own checkpoint."""
        topology = self._handle.topology
        if topology.draft is None or topology.draft.spec.target is None:
            return False
        return topology.draft.spec.source == topology.target.spec.source

    def _plan_of(self, model: str) -> ModelPlan:
        topology = self._handle.topology
        if model == "target":
            return topology.target
        if topology.draft is None:
            raise ConfigError("This engine drafts without a model, so it has none to update. Name one in draft.model.")
        if self._drafts_with_mtp:
            raise ConfigError('An MTP head is part of the target. Give its mtp.* tensors with model="target".')
        return topology.draft

    def _store(self, change_id: str, write_files: Callable[[Path], Iterable[Path]]) -> list[str]:
        # This call raises if the engine has been shut down, after which nothing would delete the files.
        self._call(lambda: remote(self._router, Router.pid), self._handle.timeouts.stall)
        return self._handle.store.put(change_id, write_files)

    def _change(self, start_call: Callable[[], Call[Result]]) -> Result:
        """Make a change, with time to pause, to load and, if the load fails, to roll back."""
        timeouts = self._handle.timeouts
        return self._call(start_call, seconds=timeouts.pause + 2 * (timeouts.load + timeouts.job))

    def _call(self, start_call: Callable[[], Call[Result]], seconds: float) -> Result:
        """Call the router, and call it again if it is restarted meanwhile."""
        deadline = time.monotonic() + seconds
        for _ in range(_MAX_ATTEMPTS):
            try:
                return result(start_call(), seconds, "changing the engine")
            except WorkerLost:
                if time.monotonic() > deadline:
                    raise
                logger.info("The router did not answer, so this call will be repeated.", exc_info=True)
            await_restart(self._router, self._handle.timeouts)
        raise EngineError(f"The engine's router failed {_MAX_ATTEMPTS} times during this call. See Ray's logs.")
