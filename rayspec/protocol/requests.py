"""Requests, as they go from the front end to the router and from the router to a replica."""

from dataclasses import dataclass, field

from rayspec.protocol.logits_processors import Thinking
from rayspec.protocol.reward import Guidance
from rayspec.protocol.sampling import Sampling


@dataclass(slots=True)
class EngineRequest:
    """One sequence to generate. A prompt with several samples makes one request for each sample."""

    # The request's id. On a replica, this is the id of one attempt: see `attempt_id`.
    id: str
    # The prompt's tokens.
    prompt: list[int]
    # How the answer's tokens are sampled.
    sampling: Sampling
    # The most tokens that the answer may have.
    max_tokens: int

    # The strings that end the answer. The front end looks for them, because the engine sees no text.
    stop: list[str] = field(default_factory=list)
    # Whether the answer's text keeps the stop string that ended it.
    include_stop_str_in_output: bool = False
    # Whether the answer's text leaves out special tokens.
    skip_special_tokens: bool = True
    # Whether the answer's text is decoded as a continuation of the prompt. A new chat message is decoded by itself.
    continues_prompt: bool = True

    # Requests with a lower priority value run first.
    priority: int = 0
    # Requests with different salts share no cached prefixes.
    cache_salt: str = ""
    # The tokens that were generated and delivered before the request moved to this replica.
    output: list[int] = field(default_factory=list)
    # The predicted number of tokens still to come. Without a prediction, the queue is first come, first served.
    predicted: float | None = None
    # Other requests may be paused until this request's answer has this many tokens.
    head_start: int = 0
    # The seconds since the request reached the router.
    age: float = 0.0
    # The seconds since the last token of `output`.
    silence: float = 0.0

    # Whether the replica stops after the answer's first tokens, and saves the KV for another replica.
    prefill_only: bool = False
    # The id under which another replica has saved this request's KV.
    kv_source: str | None = None
    # The settings of reward-guided decoding. Without them, the request is decoded exactly.
    guidance: Guidance | None = None
    # Whether the caller reads the answer as it comes. Otherwise the caller waits for the whole answer.
    streamed: bool = True

    # If the prompt has several samples, this is an id that all their requests share.
    group: str = ""
    # The index of this sample among the samples of its prompt.
    index: int = 0

    # The name of the request's LoRA adapter.
    lora: str | None = None
    # The digest of the adapter's content. The router fills it in when it looks up the adapter's name.
    adapter_digest: str = ""
    # The adapter's number in the workers. The number 0 means no adapter.
    adapter: int = 0

    # Stop strings do not apply to the reasoning between these tags.
    reasoning_tags: Thinking | None = None
    # The date that the chat template printed in the prompt, if the template printed one.
    template_date: str = ""

    # Who sent the request. Different callers of a server share nothing. The engine's owner has the empty name.
    caller: str = ""
    # If the request names no caller, this is its call's id. The request then drafts only from that call's answers.
    unnamed_call: str = ""
    # Whether the request uses the suffix history. This is false if no other request could ever draft from the answer.
    uses_history: bool = True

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
    """Return the id under which a replica runs a request. Each time that the router starts a request is an attempt."""
    return f"{request_id}/{number}"


def request_id_of(attempt: str) -> str:
    """Undo `attempt_id`. An id that has not been through the router is returned unchanged."""
    request_id, _, _ = attempt.rpartition("/")
    if not request_id:
        return attempt
    return request_id


@dataclass(slots=True)
class TokenSequence:
    """A request in a decoding loop that the user writes, with `ModelActors`."""

    id: str  # The id by which the actors find the sequence's KV again.
    tokens: list[int]  # The prompt's tokens, and then the answer's tokens so far.
    sampling: Sampling  # How the answer's tokens are sampled.
    max_tokens: int  # The most tokens that the answer may have.

    @property
    def output(self) -> list[int]:
        """The answer's tokens so far."""
        return self.tokens[self.sampling.prompt_length :]

    @property
    def tokens_left(self) -> int:
        """The number of tokens that the answer may still get."""
        return self.sampling.prompt_length + self.max_tokens - len(self.tokens)

    @property
    def finished(self) -> bool:
        """Whether the answer has reached its length limit or a stop token."""
        if self.tokens_left <= 0:
            return True
        has_output = len(self.tokens) > self.sampling.prompt_length
        return has_output and self.tokens[-1] in self.sampling.stop_token_ids

    def extend(self, tokens: list[int]) -> None:
        """Append tokens, up to and including the first token that ends the sequence."""
        for token in tokens:
            if self.finished:
                return
            self.tokens.append(token)
