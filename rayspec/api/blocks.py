"""Calls whose one answer is a list of blocks: reasoning, text and tool calls. A stream sends each in turn."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rayspec.api.bodies import Json
from rayspec.api.call import Call, Job, new_id
from rayspec.frontend.outputs import Output, join
from rayspec.frontend.parsers.answers import AnswerFormat, AnswerParser, Kind


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    name: str | None = None  # of a call's tool
    parts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlocksCall(Call):
    def __init__(self, prefix: str, stream: bool, job: Job, answer: AnswerFormat) -> None:
        super().__init__(prefix, stream, job)
        self.blocks: list[Block] = []
        self.last: Output | None = None  # the piece that ended the answer
        self._parser = AnswerParser(answer, stream)
        self._pieces: list[Output] = []

    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[Json], object] = lambda part: part
    ) -> Json:
        self._pieces = [piece for _, piece in pieces]
        self._add(join(self._pieces))
        return self._body()

    def chunks(self, index: int, piece: Output) -> list[Json]:
        self._pieces.append(piece)
        return (self._start() if len(self._pieces) == 1 else []) + self._add(piece)

    def _add(self, piece: Output) -> list[Json]:
        """Add a piece to the blocks, and return the events that stream it."""
        events: list[Json] = []
        self.usage.add(0, piece)
        for delta in self._parser.feed(piece.text, bool(piece.finish_reason)):
            if delta.name or not self.blocks or self.blocks[-1].kind != delta.kind:
                events += self._next_block(delta.kind, delta.name)
            if delta.text:
                self.blocks[-1].parts.append(delta.text)
                events.append(self._delta(self.blocks[-1], delta.text))
        if piece.finish_reason:
            if all(block.kind == "reasoning" for block in self.blocks):  # clients expect a text or a call
                events += self._next_block("text", None)
            self.last = piece
            events += self._close(self.blocks[-1]) + self._end()
        return events

    def _extras(self) -> Json:
        """What rayspec adds to the protocol's own fields, so that the answer can be repeated."""
        lossy = {"lossy": True} if self.requests[0].guidance else {}
        return {"seed": self.requests[0].sampling.seed} | self._weights() | lossy

    def _weights(self) -> Json:
        """The fields that say which weights have made the answer so far."""
        if not self._pieces:
            return {}
        answer = join(self._pieces)
        spans = {"weights_spans": answer.weights_spans} if len(answer.weights_spans) > 1 else {}
        return self._job.weights_of(answer) | spans

    def _next_block(self, kind: Kind, name: str | None) -> list[Json]:
        events = self._close(self.blocks[-1]) if self.blocks else []
        self.blocks.append(Block(len(self.blocks), kind, name))
        return events + self._open(self.blocks[-1])

    @abstractmethod
    def _body(self) -> Json:
        """The response as it stands."""

    # The events of a stream

    @abstractmethod
    def _start(self) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _end(self) -> list[Json]: ...
