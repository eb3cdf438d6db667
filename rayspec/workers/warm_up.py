"""Makes a model on a GPU ready to serve: checks its kernels, measures its memory, and captures all its graphs.

Everything runs on a fixed prompt, called the canary. For each size n of graph, the canary's last n rows are run again,
and must give the bits that they gave in the whole prompt. So batch invariance is tested on the graphs that will serve.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from rayspec.kernels.audit import Audit
from rayspec.models.forward.paged_model import PagedModel
from rayspec.models.specs.plan import LEAST_STATES
from rayspec.protocol import BLOCK_SIZE, Array, ForwardBatch, Snapshots, blocks_for

# A dummy run does all the work that can follow the given inputs. It returns the hidden states and perhaps further
# arrays, each of which has a row for each row of the inputs.
DummyRun = Callable[[ForwardBatch], list[Array]]

# The canary has this many tokens before those of the largest pass.
_CONTEXT_TOKENS = 256

# No graph has this size, so a pass of this many rows is padded.
_PADDED_ROWS = 5

# The kernels are checked first on a pass of this many rows.
_FIRST_CHECKED_ROWS = 8

# The test tree has a root, a wrong child, the right child, and a child of the right child.
_TREE_MASKS = [0, 0, 0b1, 0b10]
_TREE_WRONG_NODE = 1
_TREE_PATH = [0, 2, 3]

# A recurrent model's canary uses three state slots.
_WHOLE_SEQUENCE_STATE = 0  # A sequence that starts at position 0 writes this state, and never reads it.
_CONTINUED_STATE = 1  # A sequence that starts later has this state.
_SNAPSHOT_STATE = 2  # The state from before such a sequence is kept here, so that the sequence can run again.

_ADVICE = (
    "Please run `python -m rayspec.gpucheck` and send us its report. Until it is fixed, try target.kernels=one_tile, "
    "which is slower on prompts, or target.kernels=torch, which is slow and whose answers can vary with the batch."
)
_FALLBACK_ADVICE = (
    "It runs through transformers. Use a model that runs natively, or accept that with target.matmul=cublas, or "
    "with target.kernels=torch, which is slow."
)


class WarmUp:
    """The warm-up of one model on one rank. All of the model's ranks must call the same methods together."""

    def __init__(self, model: PagedModel, dummy_run: DummyRun, resize: Callable[..., None]) -> None:
        """`resize` gives an empty cache to the model and to all that shares its block ids. See `PagedModel.resize`."""
        self.model = model
        self.resize = resize
        # If the kernels are batch-invariant, `capture` sets this to a digest of the canary's first hidden states.
        self.digest = ""
        self._dummy_run = dummy_run
        self._kernels = model.kernels

    def check(self) -> None:
        """Check every kind of call against its reference kernel. If a call fails on any rank, all ranks raise."""
        graph_sizes = self._kernels.graph_rows
        length = self._max_canary_length()
        num_sequences = math.ceil(graph_sizes[-1] / length)
        self._resize_cache(blocks_for(length) * num_sequences)

        audit = Audit(self._kernels)
        with audit.running():
            for num_rows in (min(_FIRST_CHECKED_ROWS, graph_sizes[-1]), *graph_sizes):
                self._dummy_run(self._canary(length, num_rows, separate_blocks=True))
        self._resize_cache(blocks_for(length))

        problem = ""
        if audit.problems:
            failures = "; ".join(f"{kernel} ({failure})" for kernel, failure in audit.problems.items())
            problem = f"Triton kernels failed their check on this GPU: {failures}. {_ADVICE}"
        self.model.ranks.require_none(problem)

    def run_largest(self) -> None:
        """Do the work that takes the most memory."""
        self._dummy_run(self._canary(self._canary_length(), self._kernels.graph_rows[-1]))

    def capture(self) -> None:
        """Capture every graph. If the kernels promise batch invariance and a graph breaks it, all ranks raise."""
        length = self._canary_length()
        expected = self._dummy_run(self._canary(length, length))

        differing_passes = []
        for num_rows in (*reversed(self._kernels.graph_rows), _PADDED_ROWS):
            inputs = self._canary(length, num_rows)
            positions = inputs.cache_slots()  # The canary's blocks are in order, so a row's slot is its position.
            if not _has_same_bits(self._dummy_run(inputs), expected, positions):
                differing_passes.append(f"a pass of {num_rows} rows")

        can_run_tree = length > len(_TREE_MASKS) and not self.model.spec.recurrent
        if can_run_tree and not self._tree_has_same_bits(length, expected):
            differing_passes.append("a tree")

        self.model.ranks.require_none(self._problem(expected, differing_passes))
        if self._kernels.invariant and expected:
            first_states = expected[0][:2]
            self.digest = hashlib.sha256(first_states.tobytes()).hexdigest()[:16]

    def _tree_has_same_bits(self, length: int, expected: list[Array]) -> bool:
        """Run a tree whose right path is tokens of the canary, and compare the hidden states along that path."""
        num_nodes = len(_TREE_MASKS)
        path_positions = length - num_nodes + np.arange(len(_TREE_PATH))

        tree = self._canary(length, num_nodes)
        tree.tree_masks = np.array(_TREE_MASKS, np.int32)
        tree.token_ids[_TREE_WRONG_NODE] = 0
        tree.token_ids[_TREE_PATH] = self._canary_tokens(path_positions)

        hidden_states = self._dummy_run(tree)[:1]
        path_states = [states[_TREE_PATH] for states in hidden_states]
        return _has_same_bits(path_states, expected, path_positions)

    def _problem(self, expected: list[Array], differing_passes: list[str]) -> str:
        """Say why the model must not serve, given the whole canary's results and the passes that differed from them."""
        spec = self.model.spec
        if expected and not np.isfinite(expected[0]).all():
            return (
                f"The hidden states of {spec.source} are not finite. Check the checkpoint, or try another target.dtype."
            )

        if differing_passes and self._kernels.invariant:
            advice = _FALLBACK_ADVICE if spec.fallback else _ADVICE
            return (
                f"On this GPU, {spec.source} gives other bits in {differing_passes[0]} than in a whole prompt, "
                f"so its answers would depend on the batch. {advice}"
            )
        return ""

    def _resize_cache(self, num_blocks: int) -> None:
        if self.model.spec.recurrent:
            self.resize(num_blocks, LEAST_STATES)
        else:
            self.resize(num_blocks)

    def _max_canary_length(self) -> int:
        return min(self.model.max_positions, self._kernels.graph_rows[-1] + _CONTEXT_TOKENS)

    def _canary_length(self) -> int:
        """Return the length of the longest canary that fits in the model's present cache."""
        caches = self.model.caches
        num_blocks = caches.blocks
        if caches.windowed:
            num_blocks = min(num_blocks, caches.hybrid_blocks)
        return min(num_blocks * BLOCK_SIZE, self._max_canary_length())

    def _canary(self, length: int, num_rows: int, separate_blocks: bool = False) -> ForwardBatch:
        """Return a pass over the last `num_rows` tokens of a canary of `length` tokens.

        If the canary is too short for that, the pass has several sequences. All but the last are the whole canary.
        The sequences share their blocks, unless `separate_blocks` is set.
        """
        first_rows = np.arange(0, num_rows, length)
        counts = np.minimum(length, num_rows - first_rows)
        positions = np.concatenate([np.arange(length - count, length) for count in counts])

        num_sequences = len(counts)
        num_blocks = blocks_for(length)
        if separate_blocks:
            block_tables = np.arange(num_sequences * num_blocks, dtype=np.int32).reshape(num_sequences, num_blocks)
        else:
            block_tables = np.tile(np.arange(num_blocks, dtype=np.int32), (num_sequences, 1))

        inputs = ForwardBatch(self._canary_tokens(positions), length - counts, counts, block_tables)
        if self.model.spec.recurrent:
            self._prepare_recurrent_states(inputs)
        return inputs

    def _prepare_recurrent_states(self, inputs: ForwardBatch) -> None:
        """Give the sequences their state slots, and compute the state from which the last sequence goes on."""
        state_slots = np.where(inputs.starts > 0, _CONTINUED_STATE, _WHOLE_SEQUENCE_STATE)
        inputs.hybrid_tables = state_slots.astype(np.int32)[:, None]
        inputs.snapshots = Snapshots(restored=[[_SNAPSHOT_STATE, _CONTINUED_STATE]], saved=[], positions={})

        last_start = int(inputs.starts[-1])
        if last_start == 0:
            return
        prefix = ForwardBatch(
            token_ids=self._canary_tokens(np.arange(last_start)),
            starts=np.zeros(1, int),
            counts=np.array([last_start]),
            block_tables=inputs.block_tables[-1:],
            hybrid_tables=np.array([[_SNAPSHOT_STATE]]),
        )
        self.model.forward(prefix)

    def _canary_tokens(self, positions: Array) -> Array:
        """Return the canary's tokens at these positions. Stepping by a prime scatters them over the ordinary tokens."""
        num_token_ids = min(self.model.spec.vocab_size, 30_000)
        return ((positions + 1) * 7919 % num_token_ids).astype(np.int32)


def spare_bytes(warm_ups: Sequence[WarmUp]) -> int:
    """Measure the memory that the busiest step of these models, which share a device, leaves for their caches."""
    stream = warm_ups[0].model.kernels.stream
    stream.take_peak_bytes()  # This resets the peak.
    for warm_up in warm_ups:
        warm_up.run_largest()
    peak_bytes = stream.take_peak_bytes()

    for warm_up in warm_ups:
        warm_up.resize(1)
    return stream.free_bytes() - peak_bytes


def _has_same_bits(results: list[Array], expected: list[Array], positions: Array) -> bool:
    """Return whether a pass's results equal the whole canary's results at the pass's positions."""
    for result, whole_result in zip(results, expected, strict=False):
        if not np.array_equal(result, whole_result[positions]):
            return False
    return True
