"""A request's state, and the rules that end it."""

import dataclasses
import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Protocol

from rayspec.protocol import BLOCK_SIZE, Event, Logprob, Stats, Submission, Verdict
from rayspec.scheduling.blocks import Lane


class Text(Protocol):
    """The request's output as text; see `rayspec.text.TextStream`."""

    def push(self, token: int, may_stop: bool) -> bool:
        """Add a token. True if it completes a stop string."""

    def take(self, final: bool) -> str:
        """The new text that is safe to show."""


@dataclass(slots=True, eq=False)
class Request:
    submission: Submission
    text: Text | None
    seniority: tuple[int, int]  # priority, then arrival; lower goes first
    tokens: list[int]  # prompt and output; append-only
    stats: Stats
    arrived: float
    proposal: list[int] = field(default_factory=list)
    target: Lane = field(default_factory=Lane)
    draft: Lane = field(default_factory=Lane)
    guesses_cached: int = 0  # leading guesses of the proposal whose KV is in the draft lane
    drafted: bool = False  # the drafter has had its turn since the last verification
    jobs: int = 0  # in flight
    finished: bool = False
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.submission.id

    @property
    def output_left(self) -> int:
        return self.submission.max_tokens - self.stats.generated_tokens

    @property
    def decoding(self) -> bool:
        """Only the newest generated token is unknown to the target."""
        return self.target.computed == len(self.tokens) - 1 and self.stats.generated_tokens > 0

    @property
    def scoring_prompt(self) -> bool:
        return self.submission.sampling.prompt_logprobs is not None and not self.stats.generated_tokens

    def history(self) -> list[int] | None:
        return list(self.tokens) if self.submission.sampling.needs_history else None

    def hashes(self) -> list[bytes]:
        """For each full block, a digest of the salt and every token up to the block's end."""
        for first in range(len(self._hashes) * BLOCK_SIZE, len(self.tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
            parent = self._hashes[-1] if first else hashlib.sha256(self.submission.cache_salt.encode()).digest()
            block = array("i", self.tokens[first : first + BLOCK_SIZE])
            self._hashes.append(hashlib.sha256(parent + block.tobytes()).digest())
        return self._hashes

    def commit(self, verdict: Verdict) -> Event:
        """Append the verdict's tokens one at a time, up to the first that ends the request."""
        event = Event(self.id, prompt_logprobs=self.prompt_logprobs if self.scoring_prompt else None)
        reason = None if self.output_left else "length"
        for token in verdict.tokens:
            if reason:
                break
            event.token_ids.append(token)
            reason = self._append(token)
        if self.submission.sampling.logprobs is not None:
            event.logprobs = verdict.logprobs[: len(event.token_ids)]
        if reason:
            return self.end(event, reason)
        if verdict.error:
            return self.end(event, "error", verdict.error)
        event.text = self.text.take(final=False) if self.text else ""
        return event

    def end(self, event: Event, reason: str, error: str | None = None) -> Event:
        self.finished = True
        event.text = self.text.take(final=True) if self.text else ""
        event.finish_reason, event.error, event.stats = reason, error, dataclasses.replace(self.stats)
        return event

    def _append(self, token: int) -> str | None:
        sampling = self.submission.sampling
        self.tokens.append(token)
        self.stats.generated_tokens += 1
        if token in sampling.stop_token_ids:
            if self.text and self.submission.include_stop_str_in_output:
                self.text.push(token, may_stop=False)
            return "stop"
        if self.text and self.text.push(token, may_stop=self.stats.generated_tokens > sampling.min_tokens):
            return "stop"
        return None if self.output_left else "length"
