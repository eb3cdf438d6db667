"""Requests and their results."""

from dataclasses import dataclass, field

from rayspec.protocol.logits_processors import PackedLogitsProcessors, Thinking


@dataclass(slots=True, frozen=True)
class Vocabulary:
    tokenizer: str  # the text of tokenizer.json
    end_tokens: tuple[int, ...]


@dataclass(slots=True)
class Sampling:
    """All that a worker needs to sample a request's tokens."""

    seed: int
    prompt_length: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    stop_token_ids: list[int] = field(default_factory=list)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processors: PackedLogitsProcessors | None = None
    prediction: list[int] = field(default_factory=list)  # the answer that the caller expects, to draft from
    processed_logprobs: bool = False  # logprobs are taken after penalties, masks, temperature and truncation

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def needs_host(self) -> bool:
        """Whether sampling needs work on the host besides the kernels: a penalty, a bias or a mask."""
        return self.penalised or self.logits_processors is not None

    @property
    def needs_history(self) -> bool:
        """Whether the host must know every token before a position to sample there."""
        return self.logits_processors is not None and self.logits_processors.reads_output


@dataclass(slots=True, frozen=True)
class Guidance:
    """The settings that make a request reward-guided, and so lossy."""

    threshold: float
    delimiter: str
    longest_step: int
    problem: str = ""  # the prompt without its chat template


@dataclass(slots=True)
class EngineRequest:
    """A request as the front end gives it to the router, and the router to a replica."""

    id: str
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    stop: list[str] = field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    continues_prompt: bool = True  # false for a new chat message, whose text is decoded by itself
    priority: int = 0
    cache_salt: str = ""
    output: list[int] = field(default_factory=list)  # already generated and delivered, if the request has moved
    predicted: float | None = None  # tokens still to come; without it, the queue is first come, first served
    head_start: int = 0  # its first tokens, for which other requests may be paused
    age: float = 0.0  # the seconds since it reached the router
    silence: float = 0.0  # the seconds since the last token of `output`
    prefill_only: bool = False  # stop after the first tokens, and save the KV for another replica
    kv_source: str | None = None  # the id under which another replica saved its KV
    guidance: Guidance | None = None
    streamed: bool = True  # false if its caller waits for the whole answer
    group: str = ""  # the same for all the samples of one prompt, if it has several
    index: int = 0  # among them
    lora: str | None = None  # the name of its adapter
    adapter_digest: str = ""  # that of the adapter's content, once the router has looked the name up
    adapter: int = 0  # its number in the workers; 0 is none
    reasoning_tags: Thinking | None = None  # Stop strings pass over the reasoning between these tags.
    template_date: str = ""  # The date that the chat template printed in the prompt, if it printed one.
    caller: str = ""  # Different callers of a server share nothing. It is empty for the engine's owner.
    unnamed_call: str = ""  # If the request names no caller, its call's id. It drafts only from that call's answers.
    uses_history: bool = True  # It is false if no other request could ever draft from the answer.

    @property
    def cache_key(self) -> str:
        """Only requests with the same key share cached prefixes."""
        return f"{self.adapter_digest}:{self.caller}:{self.cache_salt}"

    @property
    def history_key(self) -> str | None:
        """Only requests with the same key draft from each other's answers. Without a key, the answer is not stored."""
        if not self.uses_history:
            return None
        return f"{self.unnamed_call}:{self.cache_key}"


def attempt_id(request_id: str, number: int) -> str:
    """The id under which a replica runs a request. It is new each time that the router starts the request."""
    return f"{request_id}/{number}"


def request_id_of(attempt: str) -> str:
    """Undo `attempt_id`. An id that has not been through the router comes back as it is."""
    return attempt.rpartition("/")[0] or attempt


@dataclass(slots=True)
class TokenSequence:
    """A request in a loop of the user's own."""

    id: str
    tokens: list[int]  # prompt and output
    sampling: Sampling
    max_tokens: int

    @property
    def output(self) -> list[int]:
        return self.tokens[self.sampling.prompt_length :]

    @property
    def tokens_left(self) -> int:
        return self.sampling.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def finished(self) -> bool:
        generated = len(self.tokens) > self.sampling.prompt_length
        return self.tokens_left <= 0 or (generated and self.tokens[-1] in self.sampling.stop_token_ids)

    def extend(self, tokens: list[int]) -> None:
        """Append tokens, up to the first that ends the sequence."""
        for token in tokens:
            if not self.finished:
                self.tokens.append(token)


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the target. See `SamplingParams.logprobs_mode`."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first
    rank: int | None = None  # The likeliest token has rank 1. The engine always gives a rank.


@dataclass(slots=True)
class Stats:
    """What one request cost. A step's time counts in full for each request in its batch."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    rounds: int = 0  # target passes that gave tokens, after the one that ended the prefill
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0  # of a reward-guided answer
    drafter_tokens: int = 0  # those in the steps that the drafter wrote
    preemptions: int = 0
    replays: int = 0  # times that it went on elsewhere, or after a crash
    ahead_rounds: int = 0  # rounds during which the next draft was prepared
    ahead_hits: int = 0  # those whose outcome had been foreseen
    draft_seconds: float = 0.0
    target_seconds: float = 0.0
    queue_seconds: float = 0.0
    first_token_seconds: float = 0.0
    total_seconds: float = 0.0

    @property
    def acceptance(self) -> float:
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else 0.0

    @property
    def tokens_per_round(self) -> float:
        return (self.generated_tokens - 1) / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_second(self) -> float:
        """The decoding speed, from the first token to the last.

        A guided answer starts with a whole step, so all its time counts.
        """
        if self.steps:
            return self.generated_tokens / self.total_seconds if self.total_seconds else 0.0
        seconds = self.total_seconds - self.first_token_seconds
        return (self.generated_tokens - 1) / seconds if self.rounds and seconds > 0 else 0.0


@dataclass(slots=True, frozen=True)
class WeightVersion:
    """Identifies the weights that made a request's tokens."""

    version: int
    fingerprint: str
    adapter_digest: str = ""


@dataclass(slots=True)
class EngineOutput:
    """A request's next tokens. Its last output, and only that one, has a finish reason.

    The last output has stats. So has every output of a request with stop strings, since any may turn out to be last.
    """

    request_id: str
    token_ids: list[int] = field(default_factory=list)
    text: str = ""  # filled in by the front end
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # of every prompt token but the first
    finish_reason: str | None = None  # stop, length, abort or error; from a replica, also transfer or returned
    error: str | None = None
    bad_request: bool = False  # the error is the request's own fault, and would happen again
    stats: Stats | None = None
    drafter_tokens: int | None = None  # if the tokens are a step of a guided answer: all of them, or none
    remaining: float | None = None  # the tokens to come, by the running predictor
    stop_string: str | None = None  # the one that ended it; filled in by the front end
    weight_version: WeightVersion | None = (
        None  # from the router, for this and all later outputs up to the next that has one
    )

    @property
    def is_plain(self) -> bool:
        """Whether it holds nothing but tokens and a prediction."""
        extras = self.finish_reason or self.text or self.stats or self.weight_version
        return not extras and self.logprobs is None and self.prompt_logprobs is None and self.drafter_tokens is None
