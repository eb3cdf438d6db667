"""Clients that send mixed requests, hang up on some, and compare the rest with an undisturbed run."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from random import Random

from rayspec.config.sampling_params import SamplingParams
from rayspec.engine import Engine
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output, join

_TOPICS = ("rivers", "sorting a list", "the moon", "bread", "chess", "旅行", "rain", "prime numbers")
_SETTINGS: tuple[dict[str, object], ...] = (
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9, "logprobs": 2},
    {"temperature": 0.7, "repetition_penalty": 1.2, "stop": [". ", "\n\n"], "min_tokens": 6},
    {"temperature": 0.8, "structured_outputs": {"regex": "[A-Z][a-z]+( [a-z]+){5,12}\\."}},
    {"temperature": 0, "prompt_logprobs": 0, "priority": -1},
)
_HANG_UP_SHARE = 0.1


@dataclass(slots=True)
class Case:
    prompt: str
    params: SamplingParams
    expected: Output


def undisturbed(engine: Engine, count: int, random: Random, adapters: Collection[str] = ()) -> list[Case]:
    """Make requests, and answer them before any fault. They are dealt out over the base model and the adapters."""
    loras = [None, *adapters]
    prompts = [
        " ".join(f"Here is a note on {random.choice(_TOPICS)}." for _ in range(random.randint(1, 5)))
        for _ in range(count)
    ]
    params = [
        SamplingParams(seed=n, max_tokens=random.randint(8, 64), lora=loras[n % len(loras)], **random.choice(_SETTINGS))
        for n in range(count)
    ]
    return [Case(*each) for each in zip(prompts, params, engine.generate(prompts, params), strict=True)]


@dataclass(slots=True)
class Traffic:
    engine: Engine
    cases: list[Case]
    random: Random
    counts: Counter[str] = field(default_factory=Counter)
    longest_pause: float = 0.0  # between two pieces of one stream, since it was last reset
    going: bool = True

    async def client(self) -> None:
        while self.going:
            try:
                self.counts[await self._one(self.random.choice(self.cases))] += 1
            except RayspecError as error:
                self.counts[f"lost: {error}"] += 1

    async def _one(self, case: Case) -> str:
        pieces, last = list[Output](), None
        hang_up_after = self.random.randint(1, 4) if self.random.random() < _HANG_UP_SHARE else None
        async with contextlib.aclosing(self.engine.astream(case.prompt, case.params)) as stream:
            async for piece in stream:
                pieces.append(piece)
                now = time.monotonic()
                self.longest_pause, last = max(self.longest_pause, now - (last or now)), now
                if len(pieces) == hang_up_after and not piece.finish_reason:
                    break
        got, expected = join(pieces), case.expected
        if not got.finish_reason:
            return "hung up" if got.token_ids == expected.token_ids[: len(got.token_ids)] else "altered"
        fields = "token_ids", "text", "finish_reason", "logprobs", "prompt_logprobs"
        return "identical" if all(getattr(got, name) == getattr(expected, name) for name in fields) else "altered"
