"""The interface through which KV blocks leave a replica's cache and come back."""

from typing import Protocol


class KVConnector(Protocol):
    """Moves a request's KV blocks to host memory and back, and from there to another replica.

    Each call must reach the workers after the steps sent before it, and before those sent after it.
    """

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Copy these blocks and pages to host memory. The scheduler frees them at once."""

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Write the request's saved blocks from number `first` on, and its pages, into these. Then forget them."""

    def send(self, request_id: str) -> None:
        """Give up the request's saved blocks, for another replica to load."""

    def discard(self, request_id: str) -> None:
        """Forget the request's saved blocks."""


class NullConnector:
    """Moves nothing. It is for a scheduler that has no host memory and no other replica."""

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        pass

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        pass

    def send(self, request_id: str) -> None:
        pass

    def discard(self, request_id: str) -> None:
        pass
