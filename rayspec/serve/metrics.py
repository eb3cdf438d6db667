"""Prometheus metrics, under vLLM's names with a prefix of their own.

This module measures the server's own requests. The engine's counts of tokens and of cache use are in `engine_metrics`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from rayspec.actors.replica.status import Status
from rayspec.errors import RayspecError
from rayspec.frontend.outputs import Output
from rayspec.protocol import Stats
from rayspec.serve.engine_metrics import EngineCollector

_FINISH_REASONS = ("stop", "length", "abort", "error")


def _buckets(mantissas: tuple[float, ...], powers_of_ten: range) -> list[float]:
    buckets = []
    for power in powers_of_ten:
        buckets += [mantissa * 10.0**power for mantissa in mantissas]
    return buckets


_SECONDS_BUCKETS = _buckets((1, 2.5, 5), range(-3, 4))
_TOKENS_BUCKETS = _buckets((1, 2, 5), range(6))


@dataclass(slots=True, frozen=True)
class _RequestHistogram:
    """A histogram that gets one value from each finished request."""

    name: str
    help: str
    buckets: list[float]
    value_of: Callable[[Stats], float]


def _prefill_seconds(stats: Stats) -> float:
    return stats.first_token_seconds - stats.queue_seconds


def _decode_seconds(stats: Stats) -> float:
    return stats.total_seconds - stats.first_token_seconds


def _seconds_per_output_token(stats: Stats) -> float:
    num_decoded_tokens = max(1, stats.generated_tokens - 1)
    return _decode_seconds(stats) / num_decoded_tokens


_REQUEST_HISTOGRAMS = [
    _RequestHistogram(
        "time_to_first_token_seconds",
        "The time from a request's arrival to its first token.",
        _SECONDS_BUCKETS,
        lambda stats: stats.first_token_seconds,
    ),
    _RequestHistogram(
        "e2e_request_latency_seconds",
        "The time from a request's arrival to its last token.",
        _SECONDS_BUCKETS,
        lambda stats: stats.total_seconds,
    ),
    _RequestHistogram(
        "request_queue_time_seconds",
        "The time from a request's arrival to its admission.",
        _SECONDS_BUCKETS,
        lambda stats: stats.queue_seconds,
    ),
    _RequestHistogram(
        "request_prefill_time_seconds",
        "The time from a request's admission to its first token.",
        _SECONDS_BUCKETS,
        _prefill_seconds,
    ),
    _RequestHistogram(
        "request_decode_time_seconds",
        "The time from a request's first token to its last token.",
        _SECONDS_BUCKETS,
        _decode_seconds,
    ),
    _RequestHistogram(
        "request_time_per_output_token_seconds",
        "A request's decode time, divided by the number of its tokens after the first.",
        _SECONDS_BUCKETS,
        _seconds_per_output_token,
    ),
    _RequestHistogram(
        "request_prompt_tokens",
        "The number of tokens in a request's prompt.",
        _TOKENS_BUCKETS,
        lambda stats: stats.prompt_tokens,
    ),
    _RequestHistogram(
        "request_generation_tokens",
        "The number of tokens that a request generated.",
        _TOKENS_BUCKETS,
        lambda stats: stats.generated_tokens,
    ),
]


class Metrics:
    """All the metrics of one server. Each has the label `model_name`."""

    def __init__(self, model_name: str, prefix: str) -> None:
        self._model_name = model_name
        self._prefix = prefix
        self._registry = CollectorRegistry()
        self._engine_collector = EngineCollector(model_name, prefix)
        self._registry.register(self._engine_collector)

        self._request_histograms = {}
        for spec in _REQUEST_HISTOGRAMS:
            self._request_histograms[spec.name] = self._histogram(spec.name, spec.help, spec.buckets)
        self._inter_token_latency = self._histogram(
            "inter_token_latency_seconds",
            "The time between the pieces of a stream, or between the tokens of an answer that is not streamed.",
            _SECONDS_BUCKETS,
        )

        finished = self._counter("request_success", "The number of requests that have ended.", ["finished_reason"])
        self._finished_by_reason = {reason: finished.labels(model_name, reason) for reason in _FINISH_REASONS}
        self._http_requests = self._counter(
            "http_requests", "The number of HTTP requests that have ended.", ["route", "status"]
        )

    def count_http_request(self, route: str, status: int) -> None:
        self._http_requests.labels(self._model_name, route, status).inc()

    @contextlib.contextmanager
    def observing_call(self, num_sequences: int, is_streamed: bool) -> Iterator[Callable[[int, Output], None]]:
        """Record the metrics of one call. Yields the function to call with each sequence's index and piece."""
        # Each unfinished sequence has an entry, which is None until its first piece.
        last_piece_times: dict[int, float | None] = dict.fromkeys(range(num_sequences))

        def observe(sequence_index: int, piece: Output) -> None:
            now = time.perf_counter()
            last_piece_time = last_piece_times[sequence_index]
            last_piece_times[sequence_index] = now
            if last_piece_time is not None:
                self._observe_gap(now - last_piece_time, piece, is_streamed)

            if piece.stats and piece.finish_reason:
                del last_piece_times[sequence_index]
                self._observe_finish(piece.finish_reason, piece.stats)

        reason_of_unfinished = "abort"
        try:
            yield observe
        except RayspecError:
            reason_of_unfinished = "error"
            raise
        finally:
            self._finished_by_reason[reason_of_unfinished].inc(len(last_piece_times))

    def render(self, status: Status | None) -> bytes:
        """Return the metrics in Prometheus's text format. `status` is None if the engine did not answer."""
        self._engine_collector.status = status
        return generate_latest(self._registry)

    def _observe_gap(self, seconds: float, piece: Output, is_streamed: bool) -> None:
        if is_streamed:
            self._inter_token_latency.observe(seconds)
            return
        # A piece of an answer that is not streamed holds many rounds, so its tokens share the time equally.
        for _ in piece.token_ids:
            self._inter_token_latency.observe(seconds / len(piece.token_ids))

    def _observe_finish(self, finish_reason: str, stats: Stats) -> None:
        self._finished_by_reason[finish_reason].inc()
        if finish_reason == "abort":
            return  # An aborted request may have had no first token, and its length is arbitrary.
        for spec in _REQUEST_HISTOGRAMS:
            self._request_histograms[spec.name].observe(spec.value_of(stats))

    def _histogram(self, name: str, help_text: str, buckets: list[float]) -> Histogram:
        histogram = Histogram(self._prefix + name, help_text, ["model_name"], registry=self._registry, buckets=buckets)
        return histogram.labels(self._model_name)

    def _counter(self, name: str, help_text: str, labels: list[str]) -> Counter:
        return Counter(self._prefix + name, help_text, ["model_name", *labels], registry=self._registry)
