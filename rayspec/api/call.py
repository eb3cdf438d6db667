"""One API call, in any protocol: the requests that it makes, what they have cost, and how their pieces are sent.

A piece is an `Output` that holds the next tokens of one request's answer.
"""

import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from rayspec.api.bodies import Json
from rayspec.api.errors import ApiError
from rayspec.frontend.outputs import Output
from rayspec.protocol import EngineRequest, Stats
from rayspec.sampling.thinking import ThinkingTracker


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


@dataclass(slots=True, frozen=True)
class RequestGroup:
    """The engine requests of one call. The `n` requests of each prompt are adjacent."""

    model: str  # This is the name by which the client asked for the model.
    fingerprint: Callable[[str], str]  # This maps the engine's fingerprint to the server's, which covers the parsers.
    requests: list[EngineRequest]
    n: int = 1
    thinking_tracker: ThinkingTracker | None = None  # A group has a tracker if its reasoning is split from its content.

    def weight_fields(self, piece: Output) -> Json:
        """Return the fields that say which weights made an answer, or a piece of an answer."""
        return {
            "system_fingerprint": self.fingerprint(piece.fingerprint),
            "weights_version": piece.weights_version,
        }


class Usage:
    """A call's numbers of tokens so far. A prompt counts once, however many choices it has."""

    def __init__(self, group: RequestGroup) -> None:
        first_choices = group.requests[:: group.n]
        self.prompt = sum(len(request.prompt) for request in first_choices)
        self.generated = 0
        self.cached = 0
        self.drafted = 0
        self.accepted = 0
        self.reasoning = 0
        self.stats: list[Stats] = []  # Each request that has finished has an entry.
        self._group = group
        self._output_token_ids: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, index: int, piece: Output) -> None:
        """Count a piece of the request with this index."""
        self.generated += len(piece.token_ids)
        tracker = self._group.thinking_tracker
        if tracker:
            self._output_token_ids[index] += piece.token_ids

        stats = piece.stats
        if stats is None:  # Only a request's last piece has stats.
            return

        self.stats.append(stats)
        self.drafted += stats.drafted_tokens
        self.accepted += stats.accepted_tokens
        is_first_choice = index % self._group.n == 0
        if is_first_choice:
            self.cached += stats.cached_tokens
        if tracker:
            token_ids = np.array(self._output_token_ids.pop(index), np.int32)
            self.reasoning += tracker.phase(token_ids).num_reasoning


class Call(ABC):
    """Turns the pieces of a group's answers into one protocol's response, or into the events of its stream."""

    names_events = True  # If true, each event of a stream has its type as a name, and no `[DONE]` ends the stream.
    repeats_prompts = False  # If true, each choice returns its prompt, as text or as token ids.

    def __init__(self, id_prefix: str, stream: bool, group: RequestGroup) -> None:
        """The group's requests were made for this call alone, so the call completes them in place."""
        self.id = new_id(id_prefix)
        self.stream = stream
        self.requests = group.requests
        self.usage = Usage(group)
        self._group = group

        # The requests take the call's id, so that logs and traces name the call.
        for index, request in enumerate(group.requests):
            request.streamed = stream
            request.id = self.id
            if len(group.requests) > 1:
                request.id += f".{index}"

    @abstractmethod
    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[Json], object] = lambda choice: choice
    ) -> Json:
        """Build the whole response from all the pieces, each of which comes with its request's index.

        `finish` is applied to each choice as soon as that is made, so that a server can keep the choice as text.
        """

    @abstractmethod
    def chunks(self, index: int, piece: Output) -> list[Json]:
        """Take the next piece of the request with this index, and return the events to stream for it, if any."""

    @abstractmethod
    def failure(self, error: ApiError) -> Json:
        """Return the event that ends a stream which has failed."""
