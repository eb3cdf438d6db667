"""What a client and the router tell each other, besides the requests and their outputs."""

from dataclasses import dataclass

from rayspec.protocol import WeightVersion


@dataclass(slots=True, frozen=True)
class Submission:
    """The requests of one call. They are one unit for pauses, updates and adapters."""

    # This is an encoded list of `EngineRequest`.
    requests: bytes
    # At most this many of the requests may be queued or running at once.
    window: int | None = None
    # This is true if the client has sent these requests before.
    is_repeat: bool = False
    # These are the weights that made the call's latest tokens, if it has any tokens yet.
    began_on: WeightVersion | None = None


@dataclass(slots=True, frozen=True)
class Session:
    """A period in which the router has lost none of a client's requests or outputs.

    A client that sees its session change sends its requests again.
    """

    # This id changes when the router is restarted.
    incarnation_id: str
    # This id changes when the router gives up on a silent client.
    queue_id: str


@dataclass(slots=True, frozen=True)
class WeightUpdate:
    """New weights, which the client has already checked and put in the weight store."""

    # A client repeats a change whose answer a crash has lost. The router makes each change only once, by this id.
    change_id: str
    # The model is "target" or "draft".
    model: str
    files: list[str]
    # This is true if the files replace all of the model's tensors.
    is_whole: bool
    # With None, the version is one more than the model's present one.
    version: int | None


@dataclass(slots=True, frozen=True)
class AdapterUpdate:
    """Gives a name to the adapter in a file of the weight store, or with no file removes that name."""

    change_id: str
    name: str
    file: str | None


@dataclass(slots=True, frozen=True)
class AddedReplica:
    id: int
    warnings: tuple[str, ...]


@dataclass(slots=True, frozen=True)
class Publication:
    """What other programs need in order to connect to a named engine."""

    rayspec_version: str
    # This is a pickled `EngineHandle`, which only the same version of rayspec can read.
    engine_handle: bytes
