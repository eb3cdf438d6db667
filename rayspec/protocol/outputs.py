"""The results of requests, as they go from a replica to the router and from the router to the front end."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the target. See `SamplingParams.logprobs_mode`."""

    token_id: int  # The token that was sampled, or a token of the prompt.
    logprob: float  # The natural logarithm of the token's probability.
    top: dict[int, float]  # The likeliest tokens at this position with their logprobs, best first.
    rank: int | None = None  # The likeliest token has rank 1. The engine always gives a rank.


@dataclass(slots=True)
class Stats:
    """What one request cost. A step's time counts in full for each request in the step's batch."""

    prompt_tokens: int = 0  # The length of the prompt.
    cached_tokens: int = 0  # The prompt's tokens whose KV came from the prefix cache.
    generated_tokens: int = 0  # The length of the answer.
    rounds: int = 0  # The target's passes that gave the request tokens, after the pass that ended the prefill.
    drafted_tokens: int = 0  # The draft tokens that the target verified.
    accepted_tokens: int = 0  # The draft tokens that the target accepted.
    steps: int = 0  # The reasoning steps of a reward-guided answer.
    drafter_tokens: int = 0  # The tokens in the reasoning steps that the drafter wrote.
    preemptions: int = 0  # The times that the request lost its KV blocks to another request.
    replays: int = 0  # The times that the request went on in another replica, or after a crash.
    ahead_rounds: int = 0  # The rounds during which the next draft was prepared.
    ahead_hits: int = 0  # The rounds among those whose outcome the drafter had foreseen.
    draft_seconds: float = 0.0  # The drafter's time in the request's steps.
    target_seconds: float = 0.0  # The target's time in the request's steps.
    queue_seconds: float = 0.0  # The time from the request's arrival until it started to run.
    first_token_seconds: float = 0.0  # The time from the request's arrival until its first token.
    total_seconds: float = 0.0  # The time from the request's arrival until its end.

    @property
    def acceptance(self) -> float:
        """The fraction of the verified draft tokens that were accepted."""
        if not self.drafted_tokens:
            return 0.0
        return self.accepted_tokens / self.drafted_tokens

    @property
    def tokens_per_round(self) -> float:
        """The mean number of tokens that a round gave. The first token comes from the prefill, and is left out."""
        if not self.rounds:
            return 0.0
        return (self.generated_tokens - 1) / self.rounds

    @property
    def tokens_per_second(self) -> float:
        """The decoding speed, from the first token to the last.

        A reward-guided answer starts with a whole reasoning step, so all of its time counts.
        """
        is_reward_guided = self.steps > 0
        if is_reward_guided:
            if not self.total_seconds:
                return 0.0
            return self.generated_tokens / self.total_seconds

        decoding_seconds = self.total_seconds - self.first_token_seconds
        if not self.rounds or decoding_seconds <= 0:
            return 0.0
        return (self.generated_tokens - 1) / decoding_seconds


@dataclass(slots=True, frozen=True)
class WeightVersion:
    """Identifies the weights that made a request's tokens."""

    version: int  # The number that the latest weight update gave the target. It starts at 0.
    fingerprint: str  # The engine's fingerprint with those weights.
    adapter_digest: str = ""  # The digest of the request's LoRA adapter, if the request has one.


@dataclass(slots=True)
class EngineOutput:
    """A request's next tokens."""

    # The id of the request.
    request_id: str
    # The tokens that are new since the request's previous output.
    token_ids: list[int] = field(default_factory=list)
    # The new text. The front end fills it in.
    text: str = ""
    # The logprob of each new token, if the request asks for logprobs.
    logprobs: list[Logprob] | None = None
    # The logprob of every token of the prompt but the first, if the request asks for them.
    prompt_logprobs: list[Logprob] | None = None

    # Why the request has ended: "stop", "length", "abort" or "error". A replica may also say "transfer" or "returned".
    # A request's last output has a finish reason, and no other output has one.
    finish_reason: str | None = None
    # The message for the user, if an error ended the request.
    error: str | None = None
    # Whether the error is the request's own fault, and so would happen again.
    bad_request: bool = False
    # What the request has cost so far. The last output has stats. So has every output of a request with stop strings,
    # since any of those outputs may turn out to be the last.
    stats: Stats | None = None

    # If the tokens are a reasoning step of a reward-guided answer, this is how many the drafter wrote: all or none.
    drafter_tokens: int | None = None
    # The number of tokens still to come, as predicted from the model's hidden state.
    remaining: float | None = None
    # The stop string that ended the request. The front end fills it in.
    stop_string: str | None = None
    # The weights that made this output, and the later outputs up to the next one with a version. The router sets it.
    weight_version: WeightVersion | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the output holds nothing but tokens and a predicted length."""
        if self.finish_reason or self.text or self.stats or self.weight_version:
            return False
        return self.logprobs is None and self.prompt_logprobs is None and self.drafter_tokens is None
