"""What a client keeps of its unfinished requests, so that it can send them again from where they are."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rayspec.actors.router.messages import Session
from rayspec.cluster.calls import Call
from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.protocol import EngineOutput, EngineRequest, Stats, WeightVersion

Listener = Callable[[EngineOutput], None]


@dataclass(slots=True, eq=False)
class OpenCall:
    """What the requests of one call have in common."""

    listener: Listener
    window: int | None
    submit_time: float
    # This is the Ray call that last sent the requests.
    submit_call: Call[Session] | None = None
    # These are the weights that made the call's latest tokens.
    weight_version: WeightVersion | None = None
    # This has the digest of each adapter that the call has run on, by the adapter's name.
    adapter_digests: dict[str | None, str] = field(default_factory=dict)


@dataclass(slots=True)
class OpenRequest:
    """One unfinished request, with the tokens that its caller has been given."""

    request: EngineRequest
    call: OpenCall
    tokens: list[int] = field(default_factory=list)
    weight_version: WeightVersion | None = None
    first_token_seconds: float | None = None
    # The processor is made when the first output arrives.
    processor: OutputProcessor | None = None
    # These count the steps and the drafter's tokens of a reward-guided answer.
    guided_counts: Stats = field(default_factory=Stats)
    # These are the counts from before the request was last sent again.
    earlier_counts: Stats = field(default_factory=Stats)
    # This counts the router's restarts since the request's last token.
    num_router_restarts: int = 0

    def record(self, output: EngineOutput) -> None:
        """Keep an output's tokens and weight version, and add to its stats the counts that the router no longer has."""
        if output.weight_version:
            self.weight_version = output.weight_version
            if output.finish_reason not in ("abort", "error"):
                self.call.weight_version = output.weight_version
                self.call.adapter_digests[self.request.lora] = output.weight_version.adapter_digest
        output.weight_version = self.weight_version

        if output.token_ids:
            self.tokens += output.token_ids
            self.num_router_restarts = 0
        if output.drafter_tokens is not None:
            self.guided_counts.steps += 1
            self.guided_counts.drafter_tokens += output.drafter_tokens
        if output.stats:
            output.stats.replays += self.earlier_counts.replays
            output.stats.steps += self.earlier_counts.steps
            output.stats.drafter_tokens += self.earlier_counts.drafter_tokens

    def record_times(self, output: EngineOutput, now: float) -> None:
        """Note when the first output came, and put the caller's waiting times in the stats of the last output."""
        seconds = now - self.call.submit_time
        if self.first_token_seconds is None:
            self.first_token_seconds = seconds

        stats = output.stats
        if stats:
            stats.first_token_seconds = self.first_token_seconds
            stats.total_seconds = seconds
            # A replayed request has been queued again since its first token.
            stats.queue_seconds = min(stats.queue_seconds, self.first_token_seconds)

    def replay(self, now: float) -> EngineRequest:
        """Count a replay, and return the request that goes on from the delivered tokens, with the call's adapter."""
        self.earlier_counts = replace(self.guided_counts, replays=self.earlier_counts.replays + 1)
        return replace(
            self.request,
            output=self.tokens,
            age=now - self.call.submit_time,
            adapter_digest=self.call.adapter_digests.get(self.request.lora, ""),
        )
