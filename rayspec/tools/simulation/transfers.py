"""The time that KV takes to move, to host memory and to other replicas."""

from dataclasses import dataclass, field
from typing import Any

from rayspec.planning.roofline import copy_seconds, network_seconds


@dataclass(slots=True)
class TimedConnector:
    """A `KVConnector` that moves nothing. A copy to or from host memory holds up the target's next step."""

    block_bytes: float  # on one rank; the ranks copy side by side
    _saved: dict[str, int] = field(default_factory=dict)  # blocks in host memory, by request
    _sent: dict[str, Any] = field(default_factory=dict)
    _seconds: float = 0.0
    _network_seconds: float = 0.0

    def save(self, request_id: str, blocks: list[int], hybrid_blocks: list[int]) -> None:
        self._saved[request_id] = len(blocks)
        self._seconds += copy_seconds(len(blocks) * self.block_bytes)

    def load(self, request_id: str, first: int, blocks: list[int], hybrid_blocks: list[int]) -> None:
        del self._saved[request_id]
        self._seconds += copy_seconds(len(blocks) * self.block_bytes)

    def send(self, request_id: str) -> None:
        self._sent[request_id] = blocks = self._saved.pop(request_id)
        self._network_seconds += network_seconds(blocks * self.block_bytes)

    def discard(self, request_id: str) -> None:
        del self._saved[request_id]

    def fetch(self, request_id: str, sent: Any) -> None:
        """Take what another replica's connector has sent, if anything."""
        if sent is not None:
            self._saved[request_id] = sent

    def take_seconds(self) -> float:
        """The device's time for the copies since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def take_sent(self) -> tuple[dict[str, Any], float]:
        """What has been sent since the last call, by request, and the seconds until it has all arrived."""
        taken, self._sent, self._network_seconds = (self._sent, self._seconds + self._network_seconds), {}, 0.0
        return taken
