"""The prompts of a benchmark or a training run."""

import gzip
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar, cast

from rayspec.errors import ConfigError
from rayspec.files.records import Record, read_records
from rayspec.frontend.messages.conversation import Conversation, is_conversation

T = TypeVar("T")


@dataclass(slots=True, frozen=True)
class Labelled:
    """A prompt, with where it came from."""

    messages: Conversation
    source: str  # This is the file's name.
    place: str  # This is the path and the line.


def records_in(path: Path) -> Iterator[tuple[str, Record]]:
    """Yield each record of a file with its place (the path and the line), for error messages."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for record in read_records(cast(IO[bytes], file), str(path)):
                yield f"{path}, line {record.line}", record
    except (OSError, EOFError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from None


def interleave(groups: Iterable[Iterable[T]]) -> list[T]:
    """Take an item from each group in turn, until all are empty."""
    return [item for row in itertools.zip_longest(*groups) for item in row if item is not None]


def read_labelled(path: Path, limit: int | None) -> list[Labelled]:
    """Read conversations, from each category in turn, so that a small limit still covers them all."""
    categories: defaultdict[str, list[Labelled]] = defaultdict(list)
    for place, record in records_in(path):
        prompt = record.value.get("prompt")
        messages = record.value.get("messages", [])
        if "messages" not in record.value and isinstance(prompt, str):
            messages = [{"role": "user", "content": prompt}]
        if not is_conversation(messages):
            problem = record.error or 'no prompt. Give a "prompt" string or a "messages" list'
            raise ConfigError(f"{place}: {problem}.")
        categories[str(record.value.get("category"))].append(Labelled(messages, path.stem, place))
    if not categories:
        raise ConfigError(f'{path} has no prompts. Write one {{"prompt": "..."}} a line.')
    return interleave(categories.values())[:limit]


def read_prompts(path: Path, limit: int | None) -> list[Conversation]:
    return [labelled.messages for labelled in read_labelled(path, limit)]
