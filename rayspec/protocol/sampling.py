"""What a worker needs in order to sample a request's tokens."""

from dataclasses import dataclass, field

from rayspec.protocol.logits_processors import PackedLogitsProcessors


@dataclass(slots=True, frozen=True)
class Vocabulary:
    """The target's tokenizer, for the workers that follow grammars or translate between tokenizers."""

    tokenizer: str  # The text of tokenizer.json.
    end_tokens: tuple[int, ...]  # The model's end-of-sequence tokens.


@dataclass(slots=True)
class Sampling:
    """A request's sampling parameters, after the front end has checked them and has turned their text into tokens."""

    seed: int  # The seed of the sampling noise, which the drafter and the target share.
    prompt_length: int  # The number of tokens in the prompt. The tokens after those are the answer.
    temperature: float = 0.0  # The logits are divided by the temperature. Zero means greedy decoding.
    top_k: int = 0  # Only this many of the likeliest tokens are kept. Zero keeps all.
    top_p: float = 1.0  # Only the likeliest tokens that make up this much probability are kept.
    min_p: float = 0.0  # A token is dropped if it has less than this fraction of the likeliest token's probability.
    repetition_penalty: float = 1.0  # This factor lowers the logit of each token in the prompt or the answer.
    presence_penalty: float = 0.0  # This is subtracted from the logit of each token in the answer.
    frequency_penalty: float = 0.0  # This is subtracted from a token's logit for each time that it is in the answer.
    min_tokens: int = 0  # The stop tokens are forbidden until the answer has this many tokens.
    stop_token_ids: list[int] = field(default_factory=list)  # Each of these tokens ends the answer.
    logprobs: int | None = None  # If set, each new token's logprob is reported, with this many of the likeliest tokens.
    prompt_logprobs: int | None = None  # This is like `logprobs`, for the tokens of the prompt.
    logits_processors: PackedLogitsProcessors | None = None  # The logit bias, and the settings that forbid tokens.
    prediction: list[int] = field(default_factory=list)  # The answer that the caller expects, to draft from.
    processed_logprobs: bool = False  # Logprobs are taken after the penalties, masks, temperature and truncation.

    @property
    def penalised(self) -> bool:
        """Whether any of the three penalties is on."""
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def needs_host(self) -> bool:
        """Whether sampling needs work on the host besides the kernels, for a penalty, a bias or a mask."""
        return self.penalised or self.logits_processors is not None

    @property
    def needs_history(self) -> bool:
        """Whether the host must know every token before a position in order to sample at that position."""
        return self.logits_processors is not None and self.logits_processors.reads_output
