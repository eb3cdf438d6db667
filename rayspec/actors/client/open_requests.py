"""What a client keeps of its unfinished requests, so that it can send them again from where they are."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.protocol import EngineOutput, EngineRequest, Stats, WeightVersion

Listener = Callable[[EngineOutput], None]


@dataclass(slots=True, eq=False)
class OpenCall:
    """What the requests of one call have in common."""

    listener: Listener
    window: int | None
    submitted: float
    submit_call: Any = None  # The Ray call that last sent the requests.
    weight_version: WeightVersion | None = None  # The weights that made the call's latest tokens.
    adapter_digests: dict[str | None, str] = field(default_factory=dict)  # By the adapter's name.


@dataclass(slots=True)
class OpenRequest:
    request: EngineRequest
    call: OpenCall
    first_token: float | None = None
    processor: OutputProcessor | None = None  # It is made when the first output arrives.
    tokens: list[int] = field(default_factory=list)
    weight_version: WeightVersion | None = None
    guided_counts: Stats = field(default_factory=Stats)  # The steps and the drafter's tokens of a guided answer.
    earlier: Stats = field(default_factory=Stats)  # The counts from before the request was last sent again.
    router_restarts: int = 0  # Since its last token.

    def record(self, output: EngineOutput) -> None:
        """Keep an output's tokens and stamp, and add to its stats the counts that the router no longer has."""
        if output.weight_version:
            self.weight_version = output.weight_version
            if output.finish_reason not in ("abort", "error"):
                self.call.weight_version = output.weight_version
                self.call.adapter_digests[self.request.lora] = output.weight_version.adapter_digest
        output.weight_version = self.weight_version
        if output.token_ids:
            self.tokens += output.token_ids
            self.router_restarts = 0
        if output.drafter_tokens is not None:
            self.guided_counts.steps += 1
            self.guided_counts.drafter_tokens += output.drafter_tokens
        if output.stats:
            output.stats.replays += self.earlier.replays
            output.stats.steps += self.earlier.steps
            output.stats.drafter_tokens += self.earlier.drafter_tokens

    def replay(self, now: float) -> EngineRequest:
        """Count a replay, and return the request that goes on from the delivered tokens, with the call's adapter."""
        self.earlier = replace(self.guided_counts, replays=self.earlier.replays + 1)
        return replace(
            self.request,
            output=self.tokens,
            age=now - self.call.submitted,
            adapter_digest=self.call.adapter_digests.get(self.request.lora, ""),
        )
