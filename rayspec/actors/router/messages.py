"""What a client and the router tell each other, besides the requests and their outputs."""

from dataclasses import dataclass

from rayspec.protocol import WeightVersion


@dataclass(slots=True, frozen=True)
class Submission:
    """The requests of one call. They are one unit for pauses, updates and adapters."""

    requests: bytes
    window: int | None = None  # The most of them that may be queued or running at once.
    is_repeat: bool = False  # The client has sent these requests before.
    began_on: WeightVersion | None = None  # The weights that made the call's latest tokens, if it has any yet.


@dataclass(slots=True, frozen=True)
class Session:
    """A period in which the router has lost none of a client's requests or outputs.

    A client that sees its session change sends its requests again.
    """

    router_life: str  # A restart of the router changes this id.
    queue_id: str  # This id changes when the router gives up on a silent client.
