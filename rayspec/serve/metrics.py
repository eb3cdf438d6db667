"""Prometheus metrics, under vLLM's names with a prefix of their own.

Counts of tokens and of cache use are the engine's. Latencies are those of this server's own requests.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rayspec.actors.replica.status import Status
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output
from rayspec.protocol import Stats
from rayspec.speculation.control.controller import OFF_REASONS

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_INTER_TOKEN = "inter_token_latency_seconds"


def _decode_seconds(stats: Stats) -> float:
    return stats.total_seconds - stats.first_token_seconds


_PER_REQUEST: dict[str, tuple[str, Callable[[Stats], float]]] = {
    "time_to_first_token_seconds": ("From arrival to the first token.", lambda s: s.first_token_seconds),
    "e2e_request_latency_seconds": ("From arrival to the last token.", lambda s: s.total_seconds),
    "request_queue_time_seconds": ("From arrival to admission.", lambda s: s.queue_seconds),
    "request_prefill_time_seconds": (
        "From admission to the first token.",
        lambda s: s.first_token_seconds - s.queue_seconds,
    ),
    "request_decode_time_seconds": ("From the first token to the last.", _decode_seconds),
    "request_time_per_output_token_seconds": (
        "Decoding time over the tokens after the first.",
        lambda s: _decode_seconds(s) / max(1, s.generated_tokens - 1),
    ),
    "request_prompt_tokens": ("A request's prompt tokens.", lambda s: s.prompt_tokens),
    "request_generation_tokens": ("A request's generated tokens.", lambda s: s.generated_tokens),
}


class Metrics:
    def __init__(self, model: str, prefix: str) -> None:
        self._model, self._prefix = model, prefix
        self._status: Status | None = None
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        meanings = {name: meaning for name, (meaning, _) in _PER_REQUEST.items()}
        self._histograms = {
            name: Histogram(
                prefix + name,
                meaning,
                ["model_name"],
                registry=registry,
                buckets=_TOKENS if name.endswith("tokens") else _SECONDS,
            ).labels(model)
            for name, meaning in (
                meanings | {_INTER_TOKEN: "Between a stream's pieces, or a whole answer's tokens."}
            ).items()
        }
        ends = Counter(
            f"{prefix}request_success", "Ended requests.", ["model_name", "finished_reason"], registry=registry
        )
        self._ends = {reason: ends.labels(model, reason) for reason in ("stop", "length", "abort", "error")}
        self._statuses = Counter(
            f"{prefix}http_requests", "Ended HTTP requests.", ["model_name", "route", "status"], registry=registry
        )

    def count_status(self, route: str, status: int) -> None:
        self._statuses.labels(self._model, route, status).inc()

    @contextlib.contextmanager
    def watching(self, requests: int, streamed: bool) -> Iterator[Callable[[int, Output], None]]:
        """Record the metrics of one call's requests. Yields the function to call with each piece."""
        latest: dict[int, float | None] = dict.fromkeys(range(requests))

        def observe(index: int, piece: Output) -> None:
            before, now = latest[index], time.perf_counter()
            latest[index] = now
            if before is not None:
                gaps = 1 if streamed else len(piece.token_ids)  # whole answers come in pieces of many rounds
                for _ in range(gaps):
                    self._histograms[_INTER_TOKEN].observe((now - before) / gaps)
            if piece.stats and piece.finish_reason:
                del latest[index]
                self._ends[piece.finish_reason].inc()
                if piece.finish_reason != "abort":  # it may have had no first token, and its length is arbitrary
                    for name, (_, read) in _PER_REQUEST.items():
                        self._histograms[name].observe(read(piece.stats))

        reason = "abort"
        try:
            yield observe
        except RayspecError:
            reason = "error"
            raise
        finally:
            self._ends[reason].inc(len(latest))

    def render(self, status: Status | None) -> bytes:
        """Return the metrics in Prometheus's text format. `status` is None if the engine did not answer."""
        self._status = status
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield self._family(
            GaugeMetricFamily, "healthy", "1 if the engine can serve.", bool(status and not status.error)
        )
        if status is None:
            return
        for gauge in _gauges(status):
            yield self._family(GaugeMetricFamily, *gauge)
        for counter in _counters(status):
            yield self._family(CounterMetricFamily, *counter)
        states = GaugeMetricFamily(f"{self._prefix}replicas", "Replicas in each state.", labels=["model_name", "state"])
        for state in "starting", "up", "degraded", "recovering":
            states.add_metric([self._model, state], sum(each.state == state for each in status.replicas))
        yield states
        off = GaugeMetricFamily(
            f"{self._prefix}drafting_off", "Replicas that draft nothing, by reason.", labels=["model_name", "reason"]
        )
        for reason in OFF_REASONS:
            off.add_metric([self._model, reason], status.drafting_off.count(reason))
        yield off
        name = f"{self._prefix}spec_decode_num_accepted_tokens_per_pos"
        by_position = CounterMetricFamily(
            name, "Accepted draft tokens by place in a draft.", labels=["model_name", "position"]
        )
        for position, accepted in enumerate(status.totals.accepted_by_position):
            by_position.add_metric([self._model, str(position)], accepted)
        yield by_position

    def _family(
        self, kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, value: float
    ) -> Metric:
        family = kind(self._prefix + name, meaning, labels=["model_name"])
        family.add_metric([self._model], value)
        return family


def _gauges(status: Status) -> list[tuple[str, str, float]]:
    return [
        ("num_requests_running", "Requests in a batch.", status.running),
        ("num_requests_paused", "Requests that have begun, and make way for others.", status.paused),
        ("swap_used_bytes", "Their KV in host memory.", status.swap_bytes),
        ("num_requests_waiting", "Requests that are queued or paused.", status.waiting + status.paused),
        (
            "kv_cache_usage_perc",
            "The share of the target's cache that requests hold, up to 1.",
            status.target_cache_usage,
        ),
        ("predicted_work_tokens", "Predicted tokens outstanding.", status.predicted_work),
        ("draft_kv_cache_usage_perc", "The same for the drafter's cache.", status.draft_cache_usage),
    ]


def _counters(status: Status) -> list[tuple[str, str, float]]:
    totals = status.totals
    return [
        ("prompt_tokens", "Prompt tokens.", totals.prompt_tokens),
        ("generation_tokens", "Generated tokens.", totals.generated_tokens),
        ("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", totals.prompt_tokens),
        ("prefix_cache_hits", "Prompt tokens found there.", totals.cached_tokens),
        ("num_preemptions", "Times that a request lost its KV blocks.", totals.preemptions),
        ("spec_decode_num_drafts", "Drafts that were verified.", totals.drafts),
        ("spec_decode_num_draft_tokens", "Draft tokens that were verified.", totals.drafted_tokens),
        ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.", sum(totals.accepted_by_position)),
        ("ahead_rounds", "Rounds during which the next draft was prepared.", totals.ahead_rounds),
        ("ahead_hits", "Those whose outcome had been foreseen.", totals.ahead_hits),
        ("replays", "Times that a request went on in another place.", status.replays),
        ("draft_busy_seconds", "Time in draft steps.", totals.draft_seconds),
        ("verify_busy_seconds", "Time in the target's steps.", totals.verify_seconds),
    ]
