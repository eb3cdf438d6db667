"""The sampling settings that can be as large as the vocabulary. They are packed once for a whole request."""

import dataclasses
import hashlib
from dataclasses import dataclass, field

import msgpack


@dataclass(slots=True, frozen=True)
class Thinking:
    """The tags around the reasoning with which an answer may begin."""

    start: str  # The tag that opens the reasoning.
    end: str  # The tag that closes the reasoning.
    is_open: bool = False  # The prompt ends inside the reasoning, so the answer has no start tag.
    budget: int | None = None  # After this many tokens of reasoning, a line break and the end tag are forced.


@dataclass(slots=True)
class LogitsProcessorSpec:
    """The settings of a request that bias tokens or forbid them."""

    # By token, a number to add to the token's logit.
    logit_bias: dict[int, float] = field(default_factory=dict)
    # The only tokens that may be sampled. An empty list allows every token.
    allowed_token_ids: list[int] = field(default_factory=list)
    # The sequences of tokens that the answer may not contain.
    bad_words: list[list[int]] = field(default_factory=list)
    # The stop tokens, which are forbidden until the answer has `min_tokens` tokens.
    held_back: list[int] = field(default_factory=list)
    # The grammar that the answer must follow, in the form that llguidance takes.
    grammar: str | None = None
    # The tokens that begin a tool call, if the grammar allows either a call or JSON. See `rayspec.sampling.masks`.
    call_openings: list[int] = field(default_factory=list)
    # The reasoning that may come first. The grammar begins after the reasoning.
    thinking: Thinking | None = None

    def pack(self) -> "PackedLogitsProcessors":
        """Turn the settings into bytes, which are cheap to send and to compare."""
        values = [getattr(self, spec_field.name) for spec_field in dataclasses.fields(self)]
        data = msgpack.packb(values, default=dataclasses.astuple)
        parses_output = self.grammar is not None or self.thinking is not None
        return PackedLogitsProcessors(
            key=hashlib.sha256(data).hexdigest()[:32],
            data=data,
            reads_output=parses_output or bool(self.bad_words),
            slow_to_compile=parses_output,
        )


@dataclass(slots=True, frozen=True)
class PackedLogitsProcessors:
    """A `LogitsProcessorSpec` as bytes. A worker compiles the bytes once, and keeps the result under `key`."""

    key: str  # The digest of `data`.
    data: bytes = field(compare=False, repr=False)  # The spec's fields in order, as a msgpack list.
    reads_output: bool  # Which tokens are allowed depends on the answer so far.
    slow_to_compile: bool  # Compiling needs a grammar or the token table, so it should not happen inside a step.

    def unpack(self) -> LogitsProcessorSpec:
        *values, thinking_values = msgpack.unpackb(self.data, strict_map_key=False)
        spec = LogitsProcessorSpec(*values)
        if thinking_values is not None:
            spec.thinking = Thinking(*thinking_values)
        return spec
