"""A round's part in length prediction: asks the target how many tokens each answer still has to come.

`Target.predict_lengths` is the seam. `length_readout.py` is behind it, and `online_probe.py` is the default predictor.
"""

import numpy as np

from rayspec.protocol import Array, PersistentBatch
from rayspec.workers.commit import Commit
from rayspec.workers.scheduled_tokens import ScheduledTokens
from rayspec.workers.target import Advance, Target
from rayspec.workers.verification import Verification


def predict_remaining(
    target: Target, batch: PersistentBatch, scheduled: ScheduledTokens, verification: Verification, committed: Commit
) -> Array | None:
    """Return the round's `StepOutput.remaining`."""
    last_rows = committed.last_rows
    if len(last_rows) == 0:
        return None

    trees = verification.trees
    requests = trees.requests[last_rows]
    slots = scheduled.slots[requests]
    num_new = trees.depths[last_rows] + 1
    num_tokens = scheduled.num_tokens[requests] + num_new
    stopped = committed.output.stopped[requests]
    advance = Advance(
        slots=slots,
        pass_rows=trees.pass_rows[last_rows],
        num_generated=num_tokens - batch.prompt_length[slots],
        num_new=num_new,
        stopped=stopped,
        ended=stopped | (num_tokens >= batch.max_length[slots]),
    )

    predictions = target.predict_lengths(batch, advance)
    if predictions is None:
        return None

    remaining = np.full(len(scheduled.slots), np.nan)
    remaining[requests] = predictions
    return remaining
