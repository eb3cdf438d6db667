"""Calls whose one answer is a list of content blocks: reasoning, text and tool calls. A stream sends each in turn."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from rayspec.api.bodies import Json
from rayspec.api.call import Call, RequestGroup, new_id
from rayspec.frontend.outputs import Output, join
from rayspec.frontend.parsers.answers import AnswerFormat, AnswerParser, Kind


@dataclass(slots=True)
class ContentBlock:
    """A run of reasoning, a run of text, or one tool call, whose text is its arguments."""

    index: int
    kind: Kind
    tool_name: str | None = None  # Only a tool call has a name.
    deltas: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.deltas)


class ContentBlocksCall(Call):
    """Splits an answer into content blocks. A subclass writes the blocks and their events in its protocol's form."""

    def __init__(self, id_prefix: str, stream: bool, group: RequestGroup, answer_format: AnswerFormat) -> None:
        super().__init__(id_prefix, stream, group)
        self._blocks: list[ContentBlock] = []
        self._pieces: list[Output] = []
        self._final_piece: Output | None = None  # This is None until the answer has finished.
        self._parser = AnswerParser(answer_format, stream)

    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[Json], object] = lambda choice: choice
    ) -> Json:
        self._pieces = [piece for _, piece in pieces]
        self._add_to_blocks(join(self._pieces))
        return self._body()

    def chunks(self, index: int, piece: Output) -> list[Json]:
        is_first_piece = not self._pieces
        self._pieces.append(piece)

        events = []
        if is_first_piece:
            events += self._start_events()
        events += self._add_to_blocks(piece)
        return events

    def _add_to_blocks(self, piece: Output) -> list[Json]:
        """Add a piece to the blocks, and return the events that stream the piece."""
        self.usage.add(0, piece)
        is_finished = bool(piece.finish_reason)

        events: list[Json] = []
        for delta in self._parser.feed(piece.text, is_finished):
            # A delta with a name starts a tool call, even directly after another call.
            if delta.name or not self._blocks or self._blocks[-1].kind != delta.kind:
                events += self._start_block(delta.kind, delta.name)
            if delta.text:
                block = self._blocks[-1]
                block.deltas.append(delta.text)
                events.append(self._delta_event(block, delta.text))

        if is_finished:
            # Clients expect a text or a tool call in every answer.
            if all(block.kind == "reasoning" for block in self._blocks):
                events += self._start_block("text", tool_name=None)
            self._final_piece = piece
            events += self._block_stop_events(self._blocks[-1])
            events += self._end_events()
        return events

    def _start_block(self, kind: Kind, tool_name: str | None) -> list[Json]:
        """End the current block and start the next block. Return the events for both."""
        events = []
        if self._blocks:
            events += self._block_stop_events(self._blocks[-1])

        block = ContentBlock(index=len(self._blocks), kind=kind, tool_name=tool_name)
        self._blocks.append(block)
        events += self._block_start_events(block)
        return events

    def _extra_fields(self) -> Json:
        """Return what rayspec adds to the protocol's own fields, so that the answer can be repeated."""
        request = self.requests[0]
        fields: Json = {"seed": request.sampling.seed}
        fields.update(self._weight_fields())
        if request.guidance:
            fields["lossy"] = True
        return fields

    def _weight_fields(self) -> Json:
        """Return the fields that say which weights have made the answer so far."""
        if not self._pieces:
            return {}
        answer = join(self._pieces)
        fields = self._group.weight_fields(answer)
        if len(answer.weights_spans) > 1:
            fields["weights_spans"] = answer.weights_spans
        return fields

    @abstractmethod
    def _body(self) -> Json:
        """Return the response as it stands."""

    @abstractmethod
    def _start_events(self) -> list[Json]:
        """Return the events that open the stream."""

    @abstractmethod
    def _block_start_events(self, block: ContentBlock) -> list[Json]:
        """Return the events that announce a block, which is still empty."""

    @abstractmethod
    def _delta_event(self, block: ContentBlock, text: str) -> Json:
        """Return the event that adds this text to a block."""

    @abstractmethod
    def _block_stop_events(self, block: ContentBlock) -> list[Json]:
        """Return the events that say that a block is complete."""

    @abstractmethod
    def _end_events(self) -> list[Json]:
        """Return the events that close the stream."""
