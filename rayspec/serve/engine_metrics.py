"""Turns the engine's status into Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rayspec.actors.replica.status import Status
from rayspec.speculation.control.controller import OFF_REASONS

_REPLICA_STATES = ("starting", "up", "degraded", "recovering")


class EngineCollector(Collector):
    """Reports the `status` that it was last given. The status is None if the engine did not answer."""

    def __init__(self, model_name: str, prefix: str) -> None:
        self.status: Status | None = None
        self._model_name = model_name
        self._prefix = prefix

    def collect(self) -> Iterator[Metric]:
        status = self.status
        is_healthy = status is not None and not status.error
        yield self._gauge("healthy", "1 if the engine can serve, and otherwise 0.", is_healthy)
        if status is None:
            return

        yield from self._load_gauges(status)
        yield from self._request_counters(status)
        yield from self._speculation_counters(status)
        yield self._replicas_by_state(status)
        yield self._drafting_off_by_reason(status)
        yield self._accepted_tokens_by_position(status)

    def _load_gauges(self, status: Status) -> Iterator[Metric]:
        yield self._gauge("num_requests_running", "The number of requests that are in a batch.", status.running)
        yield self._gauge(
            "num_requests_paused", "The number of requests that have begun, and make way for others.", status.paused
        )
        yield self._gauge("swap_used_bytes", "The size of the KV that is swapped to host memory.", status.swap_bytes)
        yield self._gauge(
            "num_requests_waiting", "The number of requests that are queued or paused.", status.waiting + status.paused
        )
        yield self._gauge(
            "kv_cache_usage_perc", "The fraction of the target's KV cache that is in use.", status.target_cache_usage
        )
        yield self._gauge(
            "predicted_work_tokens",
            "The number of tokens that the unfinished requests are predicted to need.",
            status.predicted_work,
        )
        yield self._gauge(
            "draft_kv_cache_usage_perc",
            "The fraction of the drafter's KV cache that is in use.",
            status.draft_cache_usage,
        )

    def _request_counters(self, status: Status) -> Iterator[Metric]:
        totals = status.totals
        yield self._counter("prompt_tokens", "The number of prompt tokens.", totals.prompt_tokens)
        yield self._counter("generation_tokens", "The number of generated tokens.", totals.generated_tokens)
        yield self._counter(
            "prefix_cache_queries", "The number of prompt tokens looked up in the prefix cache.", totals.prompt_tokens
        )
        yield self._counter(
            "prefix_cache_hits", "The number of prompt tokens found in the prefix cache.", totals.cached_tokens
        )
        yield self._counter(
            "num_preemptions", "The number of times that a request lost its KV blocks.", totals.preemptions
        )
        yield self._counter(
            "replays", "The number of times that a request was continued from its tokens so far.", status.replays
        )

    def _speculation_counters(self, status: Status) -> Iterator[Metric]:
        totals = status.totals
        yield self._counter("spec_decode_num_drafts", "The number of drafts that were verified.", totals.drafts)
        yield self._counter(
            "spec_decode_num_draft_tokens", "The number of draft tokens that were verified.", totals.drafted_tokens
        )
        yield self._counter(
            "spec_decode_num_accepted_tokens",
            "The number of draft tokens that were accepted.",
            sum(totals.accepted_by_position),
        )
        yield self._counter(
            "ahead_rounds", "The number of rounds during which the next draft was prepared.", totals.ahead_rounds
        )
        yield self._counter(
            "ahead_hits", "The number of rounds whose outcome the prepared draft had foreseen.", totals.ahead_hits
        )
        yield self._counter("draft_busy_seconds", "The time spent in draft steps.", totals.draft_seconds)
        yield self._counter("verify_busy_seconds", "The time spent in the target's steps.", totals.verify_seconds)

    def _replicas_by_state(self, status: Status) -> Metric:
        family = GaugeMetricFamily(
            f"{self._prefix}replicas", "The number of replicas in each state.", labels=["model_name", "state"]
        )
        states = [replica.state for replica in status.replicas]
        for state in _REPLICA_STATES:
            family.add_metric([self._model_name, state], states.count(state))
        return family

    def _drafting_off_by_reason(self, status: Status) -> Metric:
        family = GaugeMetricFamily(
            f"{self._prefix}drafting_off",
            "The number of replicas that draft nothing, by reason.",
            labels=["model_name", "reason"],
        )
        for reason in OFF_REASONS:
            family.add_metric([self._model_name, reason], status.drafting_off.count(reason))
        return family

    def _accepted_tokens_by_position(self, status: Status) -> Metric:
        family = CounterMetricFamily(
            f"{self._prefix}spec_decode_num_accepted_tokens_per_pos",
            "The number of accepted draft tokens, by their position in a draft.",
            labels=["model_name", "position"],
        )
        for position, num_accepted in enumerate(status.totals.accepted_by_position):
            family.add_metric([self._model_name, str(position)], num_accepted)
        return family

    def _gauge(self, name: str, help_text: str, value: float) -> Metric:
        family = GaugeMetricFamily(self._prefix + name, help_text, labels=["model_name"])
        family.add_metric([self._model_name], value)
        return family

    def _counter(self, name: str, help_text: str, value: float) -> Metric:
        family = CounterMetricFamily(self._prefix + name, help_text, labels=["model_name"])
        family.add_metric([self._model_name], value)
        return family
