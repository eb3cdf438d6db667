"""The interface by which the dispatcher learns which weights and which adapter a request runs on."""

from rayspec.errors import EngineError
from rayspec.protocol import EngineRequest, WeightVersion


class Superseded(EngineError):
    """The weights or the adapter that an answer began on have been replaced, so the answer cannot go on."""


class Versions:
    """Says which weights a request gets. This base class is for an engine whose weights never change."""

    def bind(self, request: EngineRequest, began_on: WeightVersion | None) -> None:
        """Look up the adapter of a request that is about to be queued. Raises RequestError if there is none.

        `began_on` identifies the weights that made the request's earlier tokens. Raises Superseded if the answer cannot
        go on with the present weights.
        """

    def weight_version(self, request: EngineRequest) -> WeightVersion | None:
        """Identify the weights that the request would run on now."""
        return None
