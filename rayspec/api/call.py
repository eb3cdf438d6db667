"""One API call, in any protocol: the requests that it makes, what they have cost, and how their pieces are sent."""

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
class Job:
    """What the engine is to do for a call."""

    model: str  # as the client named it
    fingerprint: Callable[[str], str]  # maps the engine's fingerprint to the server's, which covers its parsers
    requests: list[EngineRequest]
    n: int = 1  # requests for each prompt
    tracker: ThinkingTracker | None = None  # if the answers' reasoning is split

    def weights_of(self, piece: Output) -> Json:
        """The fields that say which weights made an answer, or a piece of one."""
        return {"system_fingerprint": self.fingerprint(piece.fingerprint), "weights_version": piece.weights_version}


class Usage:
    """A call's token counts so far. A prompt counts once, however many choices it has."""

    def __init__(self, job: Job) -> None:
        self.prompt = sum(len(request.prompt) for request in job.requests[:: job.n])
        self.generated = self.cached = self.drafted = self.accepted = self.reasoning = 0
        self.stats: list[Stats] = []  # of the sequences that have ended
        self._job = job
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, index: int, piece: Output) -> None:
        self.generated += len(piece.token_ids)
        if tracker := self._job.tracker:
            self._tokens[index] += piece.token_ids
            if piece.stats:
                self.reasoning += tracker.phase(np.array(self._tokens.pop(index), np.int32)).num_reasoning
        if stats := piece.stats:
            self.stats.append(stats)
            self.cached += stats.cached_tokens * (index % self._job.n == 0)
            self.drafted, self.accepted = self.drafted + stats.drafted_tokens, self.accepted + stats.accepted_tokens


class Call(ABC):
    names_events = True  # a stream's events have their type as a name, and no `[DONE]` follows them
    repeats_prompts = False  # If true, each choice returns its prompt, as text or as token ids.

    def __init__(self, prefix: str, stream: bool, job: Job) -> None:
        """The job's requests were made for this call alone, so it completes them in place."""
        self.id, self.stream, self.requests, self.usage = new_id(prefix), stream, job.requests, Usage(job)
        self._job = job
        for index, request in enumerate(job.requests):
            request.id = f"{self.id}.{index}" if len(job.requests) > 1 else self.id  # so that logs and traces name it
            request.streamed = stream

    @abstractmethod
    def response(
        self, pieces: Iterable[tuple[int, Output]], finish: Callable[[Json], object] = lambda part: part
    ) -> Json:
        """Build the whole response. `finish` is applied to each choice as it is made, so it can be held as text."""

    @abstractmethod
    def chunks(self, index: int, piece: Output) -> list[Json]:
        """Return the events to stream, if any, now that this piece has come."""

    @abstractmethod
    def failure(self, error: ApiError) -> Json:
        """The event that ends a stream which has failed."""
