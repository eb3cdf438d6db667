"""What the router remembers of the changes that it has committed. It is saved with them, and so survives a restart."""

from collections import deque
from dataclasses import dataclass, field

_MAX_ENTRIES = 256


@dataclass(slots=True, frozen=True)
class CommittedVersion:
    """One version of the weights. The number alone would not identify it, because a caller can reuse numbers."""

    number: int
    fingerprint: str


@dataclass(slots=True)
class ChangeLog:
    # A client repeats a change whose answer a crash has lost. Its id shows that the change has been made already.
    change_ids: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_ENTRIES))
    # An answer that began on one of these earlier versions may go on, because every update since came in a pause
    # that kept the running answers.
    kept_versions: deque[CommittedVersion] = field(default_factory=lambda: deque(maxlen=_MAX_ENTRIES))

    def note_update(self, replaced: CommittedVersion, keeps_answers: bool) -> None:
        if keeps_answers:
            self.kept_versions.append(replaced)
        else:
            self.kept_versions.clear()
