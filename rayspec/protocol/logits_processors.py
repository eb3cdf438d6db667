"""The sampling settings that can be as large as the vocabulary, packed once for a whole request."""

import hashlib
from dataclasses import astuple, dataclass, field, fields

import msgpack


@dataclass(slots=True, frozen=True)
class Thinking:
    """The tags around the reasoning with which an answer may begin."""

    start: str
    end: str
    is_open: bool = False  # the prompt has the start tag already
    budget: int | None = None  # the tokens of reasoning after which a line break and the end tag are forced


@dataclass(slots=True)
class LogitsProcessorSpec:
    """What biases or forbids tokens."""

    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: list[int] = field(default_factory=list)  # empty allows all
    bad_words: list[list[int]] = field(default_factory=list)
    held_back: list[int] = field(default_factory=list)  # the stop tokens, until `min_tokens` are there
    grammar: str | None = None  # for llguidance
    call_openings: list[int] = field(default_factory=list)  # those that begin a tool call; see `_weigh_call`
    thinking: Thinking | None = None  # the grammar begins after it

    def pack(self) -> "PackedLogitsProcessors":
        data = msgpack.packb([getattr(self, each.name) for each in fields(self)], default=astuple)
        slow = self.grammar is not None or self.thinking is not None
        return PackedLogitsProcessors(hashlib.sha256(data).hexdigest()[:32], data, slow or bool(self.bad_words), slow)


@dataclass(slots=True, frozen=True)
class PackedLogitsProcessors:
    """A `LogitsProcessorSpec` as bytes, with their digest. A worker unpacks it, and keeps the result under `key`."""

    key: str
    data: bytes = field(compare=False, repr=False)
    reads_output: bool  # what they allow depends on the tokens so far
    slow_to_compile: bool

    def unpack(self) -> LogitsProcessorSpec:
        logits_processors = LogitsProcessorSpec(*(values := msgpack.unpackb(self.data, strict_map_key=False)))
        logits_processors.thinking = values[-1] and Thinking(*values[-1])
        return logits_processors
