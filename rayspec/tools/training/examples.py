"""Answered prompts with their hidden states, stored a shard at a time."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

_HELD_OUT_ONE_IN = 5


@dataclass(slots=True, frozen=True)
class Example:
    """A prompt and its answer, with their hidden states.

    Row i of a state belongs to token i; the last token has none.
    """

    index: int  # This is the prompt's index.
    source: str
    tokens: list[int]
    prompt_length: int
    cut: bool  # The answer ended at the length limit.
    file: Any = None  # This open shard has the example's states.

    @property
    def length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def held_out(self) -> bool:
        """Whether it is kept out of training. The prompt's content decides, so a repeated prompt falls on one side."""
        return zlib.crc32(json.dumps(self.tokens[: self.prompt_length]).encode()) % _HELD_OUT_ONE_IN == 0

    def state(self, kind: str) -> Tensor:
        """Load the `aux_layers`, `target` or `draft` states.

        The last two begin at the row that gives the answer's first token.
        """
        return self.file.get_tensor(f"{self.index}.{kind}")

    def progress(self) -> tuple[Tensor, Tensor]:
        """For each of the answer's rows, the tokens generated with it, and those still to come."""
        generated = torch.arange(1.0, self.length + 1)
        return generated, self.length - generated


def write_shard(path: Path, examples: Sequence[Example], states: Sequence[dict[str, Tensor]]) -> None:
    tensors = {
        f"{e.index}.{kind}": state for e, some in zip(examples, states, strict=True) for kind, state in some.items()
    }
    rows = [[each.index, each.source, each.tokens, each.prompt_length, each.cut] for each in examples]
    save_file(tensors, unfinished := path.with_suffix(".part"), {"examples": json.dumps(rows)})
    unfinished.replace(path)


def read_shards(folder: Path) -> list[Example]:
    files = [safe_open(path, framework="pt") for path in sorted(folder.glob("*.safetensors"))]
    return [
        Example(index, source, tokens, prompt_length, cut, file)
        for file in files
        for index, source, tokens, prompt_length, cut in json.loads(file.metadata()["examples"])
    ]
