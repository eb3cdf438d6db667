"""What to train, and the folder that holds one training run."""

import dataclasses
import datetime
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from rayspec.errors import ConfigError
from rayspec.files.access import require_lasting
from rayspec.frontend.templates import template_dates
from rayspec.models.hub.folder import SINGLE_FILE
from rayspec.models.specs.length_file import FILES
from rayspec.tools.workload import Labelled

FORMAT_VERSION = 1


@dataclass(slots=True, frozen=True)
class Recipe:
    output: Path
    target: str
    fit: str  # It is "joint", "dspark", "length" or "probe".
    max_tokens: int
    temperature: float
    seed: int
    epochs: int
    draft_vocab: int
    devices: int

    @property
    def states(self) -> Path:
        return self.output / "states"

    @property
    def checkpoint(self) -> Path:
        return self.output / "checkpoint.pt"

    @property
    def last_file(self) -> Path | None:
        """The file that ends the training of a drafter, or None if no drafter is trained."""
        name = {"joint": FILES["draft"], "dspark": SINGLE_FILE}.get(self.fit)
        return self.output / name if name else None

    def first_date(self) -> datetime.date:
        """Return the date that the chat template prints in this run's prompts, which is that of its first day."""
        path = self.states / "date.txt"
        if not path.is_file():
            # A folder from an earlier release has no such file, and its oldest shard shows when it began.
            shard_dates = [datetime.date.fromtimestamp(e.stat().st_mtime) for e in self.states.glob("*.safetensors")]
            unfinished = path.with_suffix(".part")
            unfinished.write_text(min(shard_dates, default=template_dates.today()).isoformat())
            unfinished.replace(path)
        return datetime.date.fromisoformat(path.read_text())

    def claim(self, prompts: list[Labelled], draft: str | None) -> None:
        """Start the folder, or check that it holds this same run."""
        require_lasting(self.output)
        fixed = {key: value for key, value in dataclasses.asdict(self).items() if key not in ("output", "devices")}
        digest = hashlib.sha256(json.dumps([each.messages for each in prompts]).encode()).hexdigest()
        wanted = {"version": FORMAT_VERSION, **fixed, "draft": draft, "prompts": digest}
        path = self.output / "training.json"
        try:
            if path.is_file() and isinstance(found := json.loads(path.read_bytes()), dict):
                if changed := [key for key in wanted if found.get(key) != wanted[key]]:
                    raise ConfigError(
                        f"{self.output} holds a run with other {', '.join(changed)}. Choose another folder."
                    )
            elif self.output.exists() and any(self.output.iterdir()):
                raise ConfigError(f"{self.output} is not empty, and holds no training run. Choose another folder.")
            else:
                self.output.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(wanted, indent=2) + "\n")
            self.states.mkdir(exist_ok=True)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot use {self.output} ({error}). Choose another folder.") from None
