"""The time that KV takes to move, to host memory and to other replicas."""

from typing import Any

from rayspec.planning.roofline import copy_seconds, network_seconds


class TimedConnector:
    """A `KVConnector` that moves nothing. A copy to or from host memory holds up the target's next step."""

    def __init__(self, block_bytes: float) -> None:
        """`block_bytes` is the size of a block on one rank, because the ranks copy side by side."""
        self._block_bytes = block_bytes
        # These two have numbers of blocks, by request.
        self._saved: dict[str, int] = {}
        self._sent: dict[str, int] = {}
        self._copy_seconds = 0.0
        self._network_seconds = 0.0

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        self._saved[request_id] = len(blocks)
        self._copy_seconds += copy_seconds(len(blocks) * self._block_bytes)

    def load(self, request_id: str, first_block: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        del self._saved[request_id]
        self._copy_seconds += copy_seconds(len(blocks) * self._block_bytes)

    def send(self, request_id: str) -> None:
        num_blocks = self._saved.pop(request_id)
        self._sent[request_id] = num_blocks
        self._network_seconds += network_seconds(num_blocks * self._block_bytes)

    def discard(self, request_id: str) -> None:
        del self._saved[request_id]

    def fetch(self, request_id: str, sent: Any) -> None:
        """Take what another replica's connector has sent, if it has sent anything."""
        if sent is not None:
            self._saved[request_id] = sent

    def take_seconds(self) -> float:
        """Return the device's time for the copies since the last call."""
        seconds = self._copy_seconds
        self._copy_seconds = 0.0
        return seconds

    def take_sent(self) -> tuple[dict[str, Any], float]:
        """Return what has been sent since the last call, by request, and the seconds until all of it has arrived."""
        sent = self._sent
        seconds = self._copy_seconds + self._network_seconds
        self._sent = {}
        self._network_seconds = 0.0
        return sent, seconds
