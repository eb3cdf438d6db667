"""Makes a model on a GPU ready to serve: checks its kernels, measures its memory, and captures all its graphs.

Everything runs on a canary prompt. The last n rows of it are run again for each size n of graph, and must give the
bits that they gave in the whole prompt. So the test of batch invariance is on the graphs that will serve.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from rayspec.kernels.audit import Audit
from rayspec.kernels.interface import Kernels
from rayspec.models.forward.paged_model import PagedModel
from rayspec.models.specs.plan import LEAST_STATES
from rayspec.protocol import BLOCK_SIZE, Array, ForwardBatch, Snapshots, blocks_for

# Runs all the work that can follow these inputs. Its results have a row for each input, hidden states first.
Rehearsal = Callable[[ForwardBatch], list[Array]]

_CONTEXT = 256  # before the largest pass
_PADDED_ROWS = 5  # no graph has this size
_TREE_SKIPS, _TREE_PATH = [0, 0, 0b1, 0b10], [0, 2, 3]  # a root, a wrong child, the right one, and its child
_ADVICE = (
    "Please run `python -m rayspec.gpucheck` and send us its report. Until it is fixed, try target.kernels=one_tile, "
    "which is slower on prompts, or target.kernels=torch, which is slow and whose answers can vary with the batch."
)
_FALLBACK_ADVICE = (
    "It runs through transformers. Use a model that runs natively, or accept that with target.matmul=cublas, or "
    "with target.kernels=torch, which is slow."
)


class WarmUp:
    def __init__(self, model: PagedModel, rehearse: Rehearsal, resize: Callable[..., None]) -> None:
        """`resize` gives the model, and all that shares its block ids, an empty cache: see `PagedModel.resize`."""
        self.model = model
        self.resize = resize
        self.digest = ""  # of the canary's first states, if they are batch-invariant
        self._rehearse, self._kernels = rehearse, model.kernels

    def check(self) -> None:
        """Check every kind of call against its reference kernel. If one fails on any rank, all ranks raise an error."""
        audit, length = Audit(self._kernels), _canary_length(self._kernels, self.model.max_positions)
        self._resize_for(blocks_for(length) * -(-self._kernels.graph_rows[-1] // length))
        with audit.running():
            for rows in min(8, self._kernels.graph_rows[-1]), *self._kernels.graph_rows:
                self._rehearse(self._canary(length, rows, apart=True))
        self._resize_for(blocks_for(length))
        failed = "; ".join(f"{name} ({problem})" for name, problem in audit.problems.items())
        self.model.ranks.require_none(failed and f"Triton kernels failed their check on this GPU: {failed}. {_ADVICE}")

    def run_largest(self) -> None:
        """Do the work that takes most memory."""
        self._rehearse(self._canary(self._length(), self._kernels.graph_rows[-1]))

    def capture(self) -> None:
        """Run every graph. If the kernels promise batch invariance and a graph breaks it, all ranks raise an error."""
        kernels, length = self._kernels, self._length()
        whole, differing = self._rehearse(self._canary(length, length)), []
        for rows in *reversed(kernels.graph_rows), _PADDED_ROWS:
            inputs = self._canary(length, rows)
            if not _equal(self._rehearse(inputs), whole, inputs.cache_slots()):
                differing.append(f"a pass of {rows} rows")
        if length > len(_TREE_SKIPS) and not self.model.spec.recurrent:
            path = np.arange(length - 4, length - 1)
            tree = dataclasses.replace(self._canary(length, 4), tree_masks=np.array(_TREE_SKIPS, np.int32))
            tree.token_ids[1], tree.token_ids[_TREE_PATH] = 0, self._tokens(path)
            if not _equal([each[_TREE_PATH] for each in self._rehearse(tree)[:1]], whole, path):
                differing.append("a tree")
        self.model.ranks.require_none(self._problem(whole, differing))
        if kernels.invariant and whole:
            self.digest = hashlib.sha256(whole[0][:2].tobytes()).hexdigest()[:16]

    def _problem(self, whole: list[Array], differing: list[str]) -> str:
        """Say why the model must not serve, given the canary's results and the passes that differed from them."""
        spec = self.model.spec
        if whole and not np.isfinite(whole[0]).all():
            return (
                f"The hidden states of {spec.source} are not finite. Check the checkpoint, or try another target.dtype."
            )
        if differing and self._kernels.invariant:
            advice = _FALLBACK_ADVICE if spec.fallback else _ADVICE
            return (
                f"On this GPU, {spec.source} gives other bits in {differing[0]} than in a whole prompt, "
                f"so its answers would depend on the batch. {advice}"
            )
        return ""

    def _resize_for(self, blocks: int) -> None:
        self.resize(blocks, *[LEAST_STATES] * self.model.spec.recurrent)

    def _length(self) -> int:
        caches = self.model.caches
        room = min(caches.blocks, caches.hybrid_blocks if caches.windowed else caches.blocks) * BLOCK_SIZE
        return min(room, _canary_length(self._kernels, self.model.max_positions))

    def _canary(self, length: int, rows: int, apart: bool = False) -> ForwardBatch:
        """The last `rows` of the canary's `length` tokens. If too few, they are repeated: `apart`, in other blocks."""
        counts = np.minimum(length, rows - np.arange(0, rows, length))
        tables = np.arange(blocks_for(length)) + apart * blocks_for(length) * np.arange(len(counts))[:, None]
        positions = np.concatenate([np.arange(length - count, length) for count in counts])
        inputs = ForwardBatch(self._tokens(positions), length - counts, counts, tables.astype(np.int32))
        if self.model.spec.recurrent:
            # The last sequence goes on from a snapshot, so that it can run again. The others never read their page.
            inputs.hybrid_tables = (counts < length).astype(np.int32)[:, None]
            inputs.snapshots = Snapshots([[2, 1]], [], {})
            if start := int(inputs.starts[-1]):
                before = self._tokens(np.arange(start)), np.zeros(1, int), np.array([start]), inputs.block_tables[-1:]
                self.model.forward(ForwardBatch(*before, hybrid_tables=np.array([[2]])))
        return inputs

    def _tokens(self, positions: Array) -> Array:
        return ((positions + 1) * 7919 % min(self.model.spec.vocab_size, 30_000)).astype(np.int32)


def spare_bytes(warm_ups: Sequence[WarmUp]) -> int:
    """Measure the memory that the busiest step of these models, which share a device, leaves for their caches."""
    stream = warm_ups[0].model.kernels.stream
    stream.take_peak_bytes()
    for each in warm_ups:
        each.run_largest()
    peak = stream.take_peak_bytes()
    for each in warm_ups:
        each.resize(1)
    return stream.free_bytes() - peak


def _canary_length(kernels: Kernels, max_positions: int) -> int:
    return min(max_positions, kernels.graph_rows[-1] + _CONTEXT)


def _equal(found: list[Array], whole: list[Array], positions: Array) -> bool:
    return all(np.array_equal(ours, theirs[positions]) for ours, theirs in zip(found, whole, strict=False))
