"""Keeps the files of updated weights and of adapters for as long as an engine uses them.

A trainer overwrites its folder, and its tensors end with it. So the engine has a copy on the head, the one node whose
loss nothing survives in any case. Any other node fetches the files that its workers need to the same paths.
Of the weights that an engine started with, it keeps only the digests.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from safetensors import SafetensorError

from rayspec.cluster.calls import result
from rayspec.cluster.ray_internals import ON_HEAD, store_delete, store_get, store_put
from rayspec.errors import ResourceError

_PART_BYTES = 32 << 20  # in one Ray call
_FILES_AHEAD = 2  # that wait to be stored, while the next is written
_NODES = "nodes"  # a folder that only the head has, with a file for each node that has fetched
_NAMESPACE = "rayspec-weights"  # in Ray's store
_ROLES = ("target", "drafter", "reward")


@dataclass(slots=True, frozen=True)
class WeightStore:
    """A file lies at CHANGE/blobs/SHA-256, where `file_digest` takes its name for its digest."""

    folder: Path
    seconds: float  # for one call

    def create(self) -> None:
        """Call it on the head."""
        (self.folder / _NODES).mkdir(parents=True, exist_ok=True)

    def put(self, change: str, files: Callable[[Path], Iterable[Path]]) -> list[str]:
        """Store files and return their paths. After an error, none is stored.

        `files` is given a temporary folder for those that it has to write.
        """
        stored: list[Future[str]] = []
        own_disk = self.folder if self._is_here else Path(tempfile.gettempdir())
        try:
            with (
                _explained(own_disk),
                tempfile.TemporaryDirectory(dir=own_disk) as scratch,
                ThreadPoolExecutor(_FILES_AHEAD) as hashing,
                ThreadPoolExecutor(1) as copying,
            ):
                for file in files(Path(scratch)):
                    digest, own = hashing.submit(_digest, file), file.parent == Path(scratch)
                    stored.append(copying.submit(self._put, file, self.folder / change / "blobs", digest, own))
                    if own and len(stored) > _FILES_AHEAD:
                        stored[-1 - _FILES_AHEAD].result()
                return [each.result() for each in stored]
        except BaseException:
            self._on_head(_delete, [self.folder / change])
            raise

    def fetch(self, paths: Iterable[str]) -> None:
        """Make sure that this node has these files."""
        for path in (path for path in map(Path, paths) if not path.is_file()):
            node = ray.get_runtime_context().get_node_id()
            with _explained(self.folder), FileLock(f"{path}.lock", timeout=10 * self.seconds):  # ranks share a node
                if not path.is_file():
                    self._download(path, node)

    def starting_digest(self, role: str, found: str) -> str:
        """The digest of the weights that a model started with. The first call for a role records `found` as that."""
        if known := store_get(_NAMESPACE, self._key(role)):
            return known.decode()
        store_put(_NAMESPACE, self._key(role), found.encode())
        return found

    def delete(self, paths: Collection[str | Path]) -> list[Any]:
        """Delete files or folders. Call it on the head. Returns the calls that do the same on the other nodes."""
        nodes = {each.name for each in self.folder.glob(f"{_NODES}/*")} if paths else set()
        _delete(paths)
        if self.folder in paths:
            for role in _ROLES:
                store_delete(_NAMESPACE, self._key(role))
        return [
            ray.remote(_delete)
            .options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
            .remote(paths)
            for node in (ray.nodes() if nodes else ())
            if node["Alive"] and node["NodeID"] in nodes
        ]

    @property
    def _is_here(self) -> bool:
        return os.access(self.folder / _NODES, os.W_OK)

    def _key(self, role: str) -> str:
        return f"{self.folder.name}/{role}"

    def _download(self, path: Path, node: str) -> None:
        unfinished = Path(f"{path}.part")
        try:
            with unfinished.open("wb") as file:
                while part := self._call(_read, path, file.tell(), self.folder / _NODES / node):
                    file.write(part)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)  # A download that filled the disk must not keep it full.

    def _put(self, file: Path, folder: Path, digest: Future[str], own: bool) -> str:
        arriving = folder / "arriving"
        if not self._is_here:
            with file.open("rb") as source:
                while part := source.read(_PART_BYTES):
                    self._call(_write, arriving, source.tell() - len(part), part)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            (os.link if own else shutil.copyfile)(file, arriving)
        self._on_head(os.replace, arriving, path := folder / digest.result())
        if own:
            file.unlink()
        return str(path)

    def _on_head(self, function: Any, *arguments: object) -> None:
        if self._is_here:
            function(*arguments)
        else:
            self._call(function, *arguments)

    def _call(self, function: Any, *arguments: object) -> Any:
        call = ray.remote(_run).options(num_cpus=0, resources=ON_HEAD).remote(self.folder, function, *arguments)
        return result(call, self.seconds, "moving weights to or from the head")


@contextlib.contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:  # safetensors reports a failed write as an error of its own.
        raise ResourceError(
            f"Cannot keep the weights in {folder} ({error}). Each node needs room for two versions of them there."
        ) from error


def _run(folder: Path, function: Any, *arguments: object) -> Any:
    with _explained(folder):
        return function(*arguments)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(path: Path, offset: int, reader: Path) -> bytes:
    reader.touch()
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_PART_BYTES)


def _write(path: Path, offset: int, part: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(part)


def _delete(paths: Iterable[str | Path]) -> None:
    for path in map(Path, paths):
        if path.parent.name != "blobs":
            shutil.rmtree(path, ignore_errors=True)
            continue
        with contextlib.suppress(OSError):  # its change's folder goes with its last file
            for file in path, path.with_suffix(".lock"):
                file.unlink(missing_ok=True)
            path.parent.rmdir()
            path.parent.parent.rmdir()
