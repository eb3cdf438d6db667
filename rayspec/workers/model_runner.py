"""Runs the target's forward passes on its devices, and samples from the logits."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rayspec.models.length_head import LengthHead
from rayspec.models.paged import PagedModel
from rayspec.protocol import Array, ForwardBatch, HiddenStates, PersistentBatch, RowError, decode, encode
from rayspec.sampling.sampler import HostRow, Sampler
from rayspec.workers.online_probe import OnlineProbe
from rayspec.workers.target import Advance, Sampled, TargetPass

_LOGIT_ELEMENTS = 192 * 152_000  # held at one time; that is 192 rows of a large vocabulary
_NOT_FINITE = "The model's logits are not finite. Check the checkpoint, or try another target.dtype."


class ModelRunner:
    """Runs the target on one rank.

    Rank 0 decides what each pass runs, and tells the other ranks, which call `follow` once for each step.
    """

    def __init__(
        self,
        model: PagedModel,
        sampler: Sampler,
        tapped: Callable[[int], Tensor] | None = None,
        length_head: LengthHead | None = None,
        probe: OnlineProbe | None = None,
    ) -> None:
        """If the proposer reads the target, `tapped(n)` gives the features of the last pass's first n rows."""
        self.model = model
        self.sampler = sampler
        self._ranks = model.ranks
        self._tapped = tapped
        self._length_head, self._probe = length_head, probe
        self._hidden = torch.empty(0)  # of the last pass
        self._inputs: ForwardBatch

    def run(self, batch: PersistentBatch, work: TargetPass) -> Sampled:
        rows, count = work.rows, len(work.sample_at)
        wanted = np.append(work.sample_at, np.array([scored_token.row for scored_token in work.targets], np.int64))
        if self._ranks.size > 1:
            self._ranks.broadcast(encode((work.inputs, wanted)))
        sampled, on_host, width = Sampled(np.empty(count, np.int64)), dict[int, HostRow](), 0
        for first, logits in self._logits(work.inputs, wanted):
            assert logits is not None
            end, width = min(count, first + len(logits)), logits.shape[1]
            scored = batch.wants_logprobs[rows.slots[first:end]].nonzero()[0].tolist()
            raw = logits[scored] if scored else logits
            if first < end:
                sampled.tokens[first:end], some = self.sampler.sample(logits[: end - first], batch, rows, first)
                on_host |= some
            for row, values in zip(scored, raw, strict=False) if scored else ():
                top = batch.rows[rows.slots[first + row]].sampling.logprobs or 0
                sampled.logprobs[first + row] = self.sampler.logprob(values, int(sampled.tokens[first + row]), top)
            for row in range(max(first, count), first + len(logits)):
                scored_token = work.targets[row - count]
                sampled.target_logprobs.append(
                    self.sampler.logprob(logits[row - first], scored_token.token, scored_token.top)
                )
        sampled.explain = lambda row: self._explain(on_host.get(row), width)
        sampled.hidden_states = self.hidden_states(work.inputs)
        self.model.wait()
        return sampled

    def move(self, sources: Array, destinations: Array) -> None:
        slots = self._inputs.cache_slots()
        if self._ranks.size > 1:
            self._ranks.broadcast(encode((slots[sources], slots[destinations])))
        self.model.move_slots(slots[sources], slots[destinations])

    def skip(self) -> None:
        if self._ranks.size > 1:
            self._ranks.broadcast(encode(None))

    def follow(self) -> None:
        """Take this rank's part in a step."""
        if work := decode(self._ranks.broadcast(b"")):
            for _ in self._logits(*work):
                pass
            if self._inputs.skips is not None:
                self.model.move_slots(*decode(self._ranks.broadcast(b"")))
            self.model.wait()

    def predict_lengths(self, batch: PersistentBatch, advance: Advance) -> Array | None:
        if self._probe:
            return self._probe.step(batch, advance, lambda rows: self._states(rows).float().cpu().numpy())
        if self._length_head:
            return np.array(self._length_head.predict(self._states(advance.rows), advance.generated.tolist()))
        return None

    def hidden_states(self, inputs: ForwardBatch) -> HiddenStates | None:
        """Return the features that the proposer needs from the pass that has just run these inputs, if it needs any."""
        if not self._tapped:
            return None
        values = self._tapped(len(inputs.token_ids)).to(torch.bfloat16).cpu()
        return HiddenStates(inputs.cache_slots(), values.view(torch.uint8).numpy().tobytes())

    def _states(self, rows: Array) -> Tensor:
        return self._hidden[torch.from_numpy(rows)]

    def _logits(self, inputs: ForwardBatch, rows: Array) -> Iterator[tuple[int, Tensor | None]]:
        """Run the pass, and yield the logits of these rows a part at a time, each with its first index."""
        self._inputs, self._hidden = inputs, self.model.forward(inputs)
        part = max(1, _LOGIT_ELEMENTS // self.model.spec.vocab_size)
        for first in range(0, len(rows), part):
            yield first, self.model.logits(self._states(rows[first : first + part]))

    def _explain(self, row: HostRow | None, width: int) -> RowError | None:
        if row and row.deferred:
            return None
        cause = row and self.sampler.dead_end(row, width)
        return RowError(cause or _NOT_FINITE, bad_request=bool(cause))
