"""Calls whose one answer is a list of blocks: reasoning, text and tool calls. A stream sends each in turn."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rayspec.api.bodies import Json
from rayspec.api.call import Call, Job, new_id
from rayspec.frontend.answers import AnswerFormat, AnswerParser, Kind
from rayspec.frontend.outputs import Output, gather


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
        self._job = job
        self._parser = AnswerParser(answer, stream)
        self._weights: Json = {}  # of the latest piece

    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[Json], object] = lambda part: part
    ) -> Json:
        self.chunks(0, gather(1, pieces)[0])
        return self._body()

    def chunks(self, index: int, piece: Output) -> list[Json]:
        started = bool(self._weights)
        self._weights = self._job.weights_of(piece)
        self._weights |= {"weights_spans": piece.weights_spans} if len(piece.weights_spans) > 1 else {}
        events = [] if started else self._start()
        self.usage.add(index, piece)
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
        return {"seed": self.requests[0].sampling.seed} | self._weights | lossy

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
