"""Keeps the files of updated weights and of adapters for as long as an engine uses them.

A trainer overwrites its folder, and its tensors end with its process. So the engine keeps a copy on the head node,
whose loss nothing survives in any case. Any other node fetches the files that its workers need, to the same paths.
Of the weights that an engine started with, the store keeps only the digests.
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
from typing import Any, TypeVar

import ray
from filelock import FileLock
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from safetensors import SafetensorError

from rayspec.cluster.calls import result
from rayspec.cluster.ray_internals import ON_HEAD, store_delete, store_get, store_put
from rayspec.errors import ResourceError

_Result = TypeVar("_Result")

_CHUNK_BYTES = 32 << 20  # One Ray call moves this much of a file.
_MAX_PENDING_FILES = 2  # This many files can wait to be stored, while the caller writes the next file.
_NODES_FOLDER = "nodes"  # Only the head has this folder. It has an empty file for each node that has fetched.
_BLOBS_FOLDER = "blobs"
_KV_NAMESPACE = "rayspec-weights"  # The starting digests are under this name in Ray's key-value store.
_ROLES = ("target", "drafter", "reward")


@dataclass(slots=True, frozen=True)
class WeightStore:
    """The files of one engine. A file lies at CHANGE/blobs/SHA-256, so `file_digest` takes its name for its digest."""

    folder: Path
    seconds: float  # This is the timeout of one Ray call.

    def create(self) -> None:
        """Create the store's folder. This must be called on the head."""
        (self.folder / _NODES_FOLDER).mkdir(parents=True, exist_ok=True)

    def put(self, change: str, files: Callable[[Path], Iterable[Path]]) -> list[str]:
        """Store the files of one change, and return their paths. After an error, no file of the change is stored.

        `files` yields the files. It is given a temporary folder for the files that it has to write first.
        """
        change_folder = self.folder / change
        local_disk = Path(tempfile.gettempdir())
        if self._is_on_head:
            local_disk = self.folder

        try:
            with _as_resource_error(local_disk), tempfile.TemporaryDirectory(dir=local_disk) as temporary:
                return self._put_all(files, Path(temporary), change_folder / _BLOBS_FOLDER)
        except BaseException:
            self._run_on_head(_delete, [change_folder])
            raise

    def fetch(self, paths: Iterable[str]) -> None:
        """Make sure that this node has these files."""
        for path in map(Path, paths):
            if path.is_file():
                continue
            # Several ranks on this node may want the file, and only the first of them downloads it.
            with _as_resource_error(self.folder), FileLock(f"{path}.lock", timeout=10 * self.seconds):
                if not path.is_file():
                    self._download(path)

    def starting_digest(self, role: str, found: str) -> str:
        """Return the digest of the weights that a model started with. The first call for a role records `found`."""
        key = self._digest_key(role)
        recorded = store_get(_KV_NAMESPACE, key)
        if recorded:
            return recorded.decode()
        store_put(_KV_NAMESPACE, key, found.encode())
        return found

    def delete(self, paths: Collection[str | Path]) -> list[Any]:
        """Delete files or folders, and return the Ray calls that do the same on the other nodes.

        This must be called on the head.
        """
        if not paths:
            return []
        # The list of nodes is read first, because it may be among the paths.
        node_ids = {marker.name for marker in self.folder.glob(f"{_NODES_FOLDER}/*")}

        _delete(paths)
        if self.folder in paths:
            for role in _ROLES:
                store_delete(_KV_NAMESPACE, self._digest_key(role))

        if not node_ids:
            return []
        calls = []
        for node in ray.nodes():
            if node["Alive"] and node["NodeID"] in node_ids:
                on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                task = ray.remote(_delete).options(num_cpus=0, scheduling_strategy=on_node)
                calls.append(task.remote(paths))
        return calls

    @property
    def _is_on_head(self) -> bool:
        """Whether this process can write the head's copy of the store directly."""
        return os.access(self.folder / _NODES_FOLDER, os.W_OK)

    def _digest_key(self, role: str) -> str:
        return f"{self.folder.name}/{role}"

    def _put_all(self, files: Callable[[Path], Iterable[Path]], temporary_folder: Path, blobs: Path) -> list[str]:
        """Write, hash and copy the files in a pipeline, with few temporary files on the disk at a time."""
        stored_paths: list[Future[str]] = []
        with ThreadPoolExecutor(_MAX_PENDING_FILES) as hasher, ThreadPoolExecutor(1) as copier:
            for file in files(temporary_folder):
                is_temporary = file.parent == temporary_folder
                digest = hasher.submit(_sha256, file)
                stored_paths.append(copier.submit(self._put_file, file, blobs, digest, is_temporary))

                if is_temporary and len(stored_paths) > _MAX_PENDING_FILES:
                    stored_paths[-1 - _MAX_PENDING_FILES].result()
            return [path.result() for path in stored_paths]

    def _put_file(self, file: Path, blobs: Path, digest: Future[str], is_temporary: bool) -> str:
        """Copy a file to the head, and name the copy after its digest once the copy is whole."""
        partial_path = blobs / "arriving"
        if self._is_on_head:
            blobs.mkdir(parents=True, exist_ok=True)
            if is_temporary:
                os.link(file, partial_path)
            else:
                shutil.copyfile(file, partial_path)
        else:
            self._upload(file, partial_path)

        stored_path = blobs / digest.result()
        self._run_on_head(os.replace, partial_path, stored_path)
        if is_temporary:
            file.unlink()
        return str(stored_path)

    def _upload(self, file: Path, head_path: Path) -> None:
        with file.open("rb") as source:
            offset = 0
            while chunk := source.read(_CHUNK_BYTES):
                self._call_head(_write_chunk, head_path, offset, chunk)
                offset += len(chunk)

    def _download(self, path: Path) -> None:
        node_marker = self.folder / _NODES_FOLDER / ray.get_runtime_context().get_node_id()
        partial_path = Path(f"{path}.part")
        try:
            with partial_path.open("wb") as file:
                while chunk := self._call_head(_read_chunk, path, file.tell(), node_marker):
                    file.write(chunk)
            partial_path.replace(path)
        finally:
            # A download that filled the disk must not keep the disk full.
            partial_path.unlink(missing_ok=True)

    def _run_on_head(self, function: Callable[..., object], *arguments: object) -> None:
        if self._is_on_head:
            function(*arguments)
        else:
            self._call_head(function, *arguments)

    def _call_head(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Run a function on the head as a Ray task, and wait for its result."""
        task = ray.remote(_run_file_operation).options(num_cpus=0, resources=ON_HEAD)
        call = task.remote(self.folder, function, *arguments)
        return result(call, self.seconds, "moving weights to or from the head")


@contextlib.contextmanager
def _as_resource_error(folder: Path) -> Iterator[None]:
    """Turn a failed read or write into a ResourceError. safetensors has its own error for a failed write."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ResourceError(
            f"Cannot keep the weights in {folder} ({error}). Each node needs room for two versions of them there."
        ) from error


def _run_file_operation(folder: Path, function: Callable[..., _Result], *arguments: object) -> _Result:
    with _as_resource_error(folder):
        return function(*arguments)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_chunk(path: Path, offset: int, node_marker: Path) -> bytes:
    """Read a chunk for another node, and record that node, so that a later deletion reaches its copy."""
    node_marker.touch()
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_CHUNK_BYTES)


def _write_chunk(path: Path, offset: int, chunk: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = "r+b" if offset else "wb"
    with path.open(mode) as file:
        file.seek(offset)
        file.write(chunk)


def _delete(paths: Iterable[str | Path]) -> None:
    """Delete this node's copies of stored files, or of whole folders."""
    for path in map(Path, paths):
        if path.parent.name != _BLOBS_FOLDER:
            shutil.rmtree(path, ignore_errors=True)
            continue

        # A change's folders are removed with the change's last file. Until then, `rmdir` fails.
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
            path.parent.rmdir()
            path.parent.parent.rmdir()
