"""Commits a verified round to the worker's table, so that the next step can start without the coordinator.

Rejected draft tokens need no rollback. Their KV lies beyond `num_computed`, where the next round writes over it.
"""

from dataclasses import dataclass

import numpy as np

from rayspec.protocol import Array, Drafts, Logprob, PersistentBatch, RowError, StepOutput, Timing
from rayspec.workers.scheduled_tokens import ScheduledTokens
from rayspec.workers.verification import Verification


@dataclass(slots=True)
class Commit:
    """A committed round."""

    output: StepOutput  # The new tokens and all that goes with them. The worker adds the timing and the statistics.
    token_rows: Array  # The sample row of each new token.
    last_rows: Array  # For each request that was sampled, the sample row at which its new tokens end.


def commit(
    batch: PersistentBatch, scheduled: ScheduledTokens, verification: Verification, num_drafted: Array
) -> Commit:
    """Append the samples along each request's accepted path, up to and including the first stop token."""
    slots = scheduled.slots
    path = verification.path

    # These arrays have an entry for each node of the path.
    requests = verification.trees.requests[path]
    depths = verification.trees.depths[path]
    tokens = verification.sampled.tokens[path]
    path_slots = slots[requests]
    is_stop = batch.is_stop(path_slots, tokens)

    # Each node gives a new token, but a stop token cuts off the nodes after it.
    path_lengths = np.bincount(requests, minlength=len(slots))
    num_new = path_lengths.copy()
    np.minimum.at(num_new, requests[is_stop], depths[is_stop] + 1)
    last_nodes = (depths == num_new[requests] - 1).nonzero()[0]
    stopped = np.zeros(len(slots), bool)
    stopped[requests[last_nodes]] = is_stop[last_nodes]

    # A last node has the sample -1 if no token was possible there, or if its sampling was deferred.
    empty_nodes = last_nodes[tokens[last_nodes] < 0]
    num_new[requests[empty_nodes]] -= 1
    errors = _errors_at(verification, path[empty_nodes])

    # Append the new tokens. The last of them has no KV yet, so the next round runs that token first.
    is_new = depths < num_new[requests]
    new_tokens = tokens[is_new].astype(np.int32)
    positions = scheduled.num_tokens[requests] + depths
    batch.tokens.data[path_slots[is_new], positions[is_new]] = new_tokens
    num_tokens = scheduled.num_tokens + num_new
    chunk_ends = scheduled.num_computed + scheduled.chunk_sizes
    batch.num_tokens[slots] = num_tokens
    batch.num_computed[slots] = np.where(scheduled.is_sampling, num_tokens - 1, chunk_ends)

    # Mark the requests that have ended, so that the steps that are already on their way skip them.
    is_at_length_limit = scheduled.is_sampling & (num_tokens >= batch.max_length[slots])
    batch.finished[slots[stopped | is_at_length_limit]] = True
    for index in errors:
        batch.finished[slots[index]] = True

    # The draft of a request that got no token does not count. A path's root is not a draft token.
    num_drafted = np.where(num_new > 0, num_drafted, 0)
    num_accepted = np.minimum(np.maximum(path_lengths - 1, 0), num_drafted)

    token_rows = path[is_new]
    output = StepOutput(
        counts=num_new,
        token_ids=new_tokens,
        stopped=stopped,
        num_drafted=num_drafted,
        num_accepted=num_accepted,
        timing=Timing(began=0.0, seconds=0.0, kernel_seconds=0.0, shapes=[]),
        hidden_states=verification.sampled.hidden_states,
        logprobs=_logprobs_at(verification, token_rows),
        prompt_logprobs=verification.prompt_logprobs,
        errors=errors,
        kept=verification.kept_steps,
    )
    return Commit(output, token_rows, last_rows=path[last_nodes])


def empty_output(num_requests: int, timing: Timing) -> StepOutput:
    """Return the output of a step that had nothing to run, as when all its requests had already ended."""
    return StepOutput(
        counts=np.zeros(num_requests, np.int64),
        token_ids=np.zeros(0, np.int32),
        stopped=np.zeros(num_requests, bool),
        num_drafted=np.zeros(num_requests, np.int64),
        num_accepted=np.zeros(num_requests, np.int64),
        timing=timing,
    )


def target_choices(verification: Verification, committed: Commit, drafts: Drafts) -> Array:
    """Return the target's token after each accepted draft token, and -1 after the others: [requests, width + 1].

    The last column has the target's token after the request's own last token. `acceptance_stats` takes the result.
    """
    trees = verification.trees
    rows = committed.token_rows
    rows = rows[trees.offsets[rows] <= drafts.width]  # A kept reasoning step can be longer than every draft.
    columns = trees.offsets[rows] - 1  # A root gets the column -1.

    choices = np.full((len(drafts.counts), drafts.width + 1), -1)
    choices[trees.requests[rows], columns] = verification.sampled.tokens[rows]
    return choices


def _errors_at(verification: Verification, rows: Array) -> dict[int, RowError]:
    """Say why these sample rows have no token, by request. A row that was only deferred has no error."""
    errors: dict[int, RowError] = {}
    explain_missing_token = verification.sampled.explain_missing_token
    if explain_missing_token is None:
        return errors

    for row in rows.tolist():
        error = explain_missing_token(row)
        if error is not None:
            errors[int(verification.trees.requests[row])] = error
    return errors


def _logprobs_at(verification: Verification, rows: Array) -> dict[int, list[Logprob]]:
    """Group the logprobs of these sample rows by request. Only the requests that ask for logprobs have any."""
    by_request: dict[int, list[Logprob]] = {}
    by_row = verification.sampled.logprobs
    if not by_row:
        return by_request

    for row in rows.tolist():
        if row in by_row:
            request = int(verification.trees.requests[row])
            by_request.setdefault(request, []).append(by_row[row])
    return by_request
