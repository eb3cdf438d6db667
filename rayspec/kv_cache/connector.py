"""The interface through which KV blocks leave a replica's cache and come back."""

from typing import Protocol


class KVConnector(Protocol):
    """Moves a request's KV blocks to host memory and back, and from there to another replica.

    The workers must carry out the calls and the steps in the order in which the scheduler made them.
    """

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Copy these full-attention and hybrid blocks to host memory. The scheduler frees the blocks at once."""

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        """Copy the request's saved KV into these blocks, and then forget the saved KV.

        The saved full-attention blocks before number `first` are skipped. All the saved hybrid blocks are copied.
        """

    def send(self, request_id: str) -> None:
        """Give up the request's saved blocks, for another replica to load."""

    def discard(self, request_id: str) -> None:
        """Forget the request's saved blocks."""


class NullConnector:
    """A connector that moves nothing, for a scheduler that has no host memory and no other replica."""

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        pass

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        pass

    def send(self, request_id: str) -> None:
        pass

    def discard(self, request_id: str) -> None:
        pass
