"""How well example predictor does on the held-out prompts."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from random import Random
from typing import Any

import numpy

from rayspec.models.heads.length import LengthHead
from rayspec.protocol import EngineRequest, Sampling
from rayspec.router.online_predictor import OnlinePredictor
from rayspec.tools.training.examples import Example
from rayspec.tools.training.lengths import States
from rayspec.workers.online_probe import STRIDE, OnlineProbe

# A function of this type returns an example's predicted lengths, example with the true length.
Pairs = Callable[[Example], list[tuple[float, float]]]


def baselines(training: list[Example]) -> dict[str, Pairs]:
    median = statistics.median(example.length for example in training)
    online = OnlinePredictor()
    for example in training:
        online.observe(_request(example), example.cut)
    return {
        "median": lambda example: [(median, example.length)],
        "online": lambda example: [(online.predict(_request(example)), example.length)],
    }


def of_online_probe(training: list[Example], max_tokens: int) -> dict[str, Pairs]:
    """Make the predictors of an engine's default probe, as it would be after serving these examples."""
    probe = OnlineProbe(training[0].state("target").shape[1])

    def features(example: Example, counts: Any) -> Any:
        return probe.features(example.state("target").float().numpy()[counts - 1], counts)

    for example in Random(0).sample(training, len(training)):
        seen = numpy.array([1, *range(STRIDE, example.length + 1, STRIDE)])
        probe.learn(features(example, seen), seen, example.length, example.cut)

    def predict(example: Example, counts: range) -> list[float]:
        return probe.predict(features(example, numpy.array(counts))).tolist()

    return _static_and_running("online probe", predict, max_tokens)


def of_head(name: str, head: LengthHead, states: States, max_tokens: int) -> dict[str, Pairs]:
    return _static_and_running(name, lambda example, counts: head.predict(states(example), counts), max_tokens)


def _static_and_running(
    name: str, predict: Callable[[Example, range], list[float]], max_tokens: int
) -> dict[str, Pairs]:
    """Make two predictors: of the whole length from the first row, and of what remains at example row."""

    def running(example: Example) -> list[tuple[float, float]]:
        counts = range(1, example.length + 1)
        predicted = predict(example, counts)
        return [
            (min(remaining, max_tokens - count), example.length - count)
            for remaining, count in zip(predicted, counts, strict=True)
        ]

    def static(example: Example) -> list[tuple[float, float]]:
        remaining_after_first_token, _ = running(example)[0]
        return [(1 + remaining_after_first_token, example.length)]

    return {f"{name}, static": static, f"{name}, running": running}


def score(predictors: dict[str, Pairs], held_out: list[Example], max_tokens: int) -> list[dict[str, Any]]:
    sources = sorted({example.source for example in held_out})
    columns = ["all"]
    if len(sources) > 1:
        columns += sources

    rows = []
    for name, predict in predictors.items():
        pairs_by_column: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for example in held_out:
            pairs = [(min(predicted, max_tokens), truth) for predicted, truth in predict(example)]
            for column in {"all", example.source}:
                pairs_by_column[column] += pairs

        row: dict[str, Any] = {"predictor": name}
        for source in columns:
            predictions, truths = numpy.array(pairs_by_column[source]).T
            row[f"{source} error"] = float(numpy.abs(predictions - truths).mean())
            row[f"{source} rank"] = _rank_correlation(predictions, truths)
        rows.append(row)
    return rows


def _rank_correlation(one: Any, other: Any) -> float | None:
    """Spearman's rank correlation, with ties at their mean rank. None if either side is constant."""
    if one.min() == one.max() or other.min() == other.max():
        return None
    return float(numpy.corrcoef(_doubled_ranks(one), _doubled_ranks(other))[0, 1])


def _doubled_ranks(values: Any) -> Any:
    ordered = numpy.sort(values)
    return numpy.searchsorted(ordered, values, "left") + numpy.searchsorted(ordered, values, "right")


def _request(example: Example) -> EngineRequest:
    split = example.prompt_length
    return EngineRequest("", example.tokens[:split], Sampling(0, split), example.length, output=example.tokens[split:])
