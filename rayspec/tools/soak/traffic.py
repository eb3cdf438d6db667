"""Clients that send mixed requests, hang up on some, and compare the rest with an undisturbed run."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from random import Random

from rayspec.config.sampling_params import SamplingParams
from rayspec.engine import Engine
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output, join

logger = logging.getLogger("rayspec")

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
    expected: dict[str, Output] = field(default_factory=dict)  # These are the undisturbed answers, by fingerprint.


def make_cases(count: int, random: Random, adapters: Collection[str] = ()) -> list[Case]:
    """Make requests, and deal them out over the base model and the adapters."""
    loras = [None, *adapters]
    cases = []
    for number in range(count):
        sentences = [f"Here is a note on {random.choice(_TOPICS)}." for _ in range(random.randint(1, 5))]
        lora = loras[number % len(loras)]
        params = SamplingParams(seed=number, max_tokens=random.randint(8, 64), lora=lora, **random.choice(_SETTINGS))
        cases.append(Case(" ".join(sentences), params))
    return cases


def record_answers(engine: Engine, cases: list[Case]) -> None:
    """Answer the cases with the weights and the adapters that the engine has now, before any fault."""
    outputs = engine.generate([case.prompt for case in cases], [case.params for case in cases])
    for case, output in zip(cases, outputs, strict=True):
        case.expected[output.fingerprint] = output


@dataclass(slots=True)
class Traffic:
    engine: Engine
    cases: list[Case]
    random: Random
    counts: Counter[str] = field(default_factory=Counter)
    longest_pause: float = 0.0  # This is the longest time between two pieces of a stream, since the last reset.
    going: bool = True

    async def client(self) -> None:
        while self.going:
            try:
                outcome = await self._send(self.random.choice(self.cases))
                self.counts[outcome] += 1
            except RayspecError as error:
                logger.exception("A request was lost.")
                self.counts[f"lost: {error}"] += 1

    async def _send(self, case: Case) -> str:
        """Stream one answer, and return "identical", "hung up" or "altered"."""
        hang_up_after = None
        if self.random.random() < _HANG_UP_SHARE:
            hang_up_after = self.random.randint(1, 4)

        pieces: list[Output] = []
        last = None
        async with contextlib.aclosing(self.engine.astream(case.prompt, case.params)) as stream:
            async for piece in stream:
                pieces.append(piece)
                now = time.monotonic()
                self.longest_pause = max(self.longest_pause, now - (last or now))
                last = now
                if len(pieces) == hang_up_after and not piece.finish_reason:
                    break

        got = join(pieces)
        expected = case.expected.get(got.fingerprint)
        if expected is None:  # An answer from two versions has a fingerprint of its own.
            return "altered"
        if not got.finish_reason:
            is_prefix = got.token_ids == expected.token_ids[: len(got.token_ids)]
            return "hung up" if is_prefix else "altered"

        fields = ("token_ids", "text", "finish_reason", "logprobs", "prompt_logprobs")
        is_identical = all(getattr(got, name) == getattr(expected, name) for name in fields)
        return "identical" if is_identical else "altered"
