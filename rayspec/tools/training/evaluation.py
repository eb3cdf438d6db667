"""How well each predictor does on the held-out prompts."""

import statistics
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

Pairs = Callable[[Example], list[tuple[float, float]]]  # predicted and true lengths


def baselines(training: list[Example]) -> dict[str, Pairs]:
    median, online = statistics.median(each.length for each in training), OnlinePredictor()
    for example in training:
        online.observe(_request(example), example.cut)
    return {
        "median": lambda each: [(median, each.length)],
        "online": lambda each: [(online.predict(_request(each)), each.length)],
    }


def of_online_probe(training: list[Example], max_tokens: int) -> dict[str, Pairs]:
    """Make the predictors of an engine's default probe, as it would be after serving these examples."""
    probe = OnlineProbe(training[0].state("target").shape[1])

    def features(example: Example, counts: Any) -> Any:
        return probe.features(example.state("target").float().numpy()[counts - 1], counts)

    for example in Random(0).sample(training, len(training)):
        seen = numpy.array([1, *range(STRIDE, example.length + 1, STRIDE)])
        probe.learn(features(example, seen), seen, example.length, example.cut)
    return _static_and_running(
        "online probe", lambda each, counts: probe.predict(features(each, numpy.array(counts))).tolist(), max_tokens
    )


def of_head(name: str, head: LengthHead, states: States, max_tokens: int) -> dict[str, Pairs]:
    return _static_and_running(name, lambda each, counts: head.predict(states(each), counts), max_tokens)


def _static_and_running(
    name: str, predict: Callable[[Example, range], list[float]], max_tokens: int
) -> dict[str, Pairs]:
    """Make two predictors: of the whole length from the first row, and of what remains at each row."""

    def running(example: Example) -> list[tuple[float, float]]:
        counts = range(1, example.length + 1)
        predicted = predict(example, counts)
        return [
            (min(each, max_tokens - count), example.length - count)
            for each, count in zip(predicted, counts, strict=True)
        ]

    return {f"{name}, static": lambda each: [(1 + running(each)[0][0], each.length)], f"{name}, running": running}


def score(predictors: dict[str, Pairs], held_out: list[Example], max_tokens: int) -> list[dict[str, Any]]:
    sources, rows = sorted({each.source for each in held_out}), []
    for name, predict in predictors.items():
        pairs = [
            (each.source, min(predicted, max_tokens), truth) for each in held_out for predicted, truth in predict(each)
        ]
        row: dict[str, Any] = {"predictor": name}
        for source in ["all", *sources] if len(sources) > 1 else ["all"]:
            predictions, truths = numpy.array([pair[1:] for pair in pairs if source in ("all", pair[0])]).T
            row[f"{source} error"] = float(numpy.abs(predictions - truths).mean())
            row[f"{source} rank"] = _rank_correlation(predictions, truths)
        rows.append(row)
    return rows


def _rank_correlation(one: Any, other: Any) -> float | None:
    """Spearman's rank correlation, with ties at their mean rank. None if either side is constant."""
    if one.min() == one.max() or other.min() == other.max():
        return None
    ranks = [
        sum(numpy.searchsorted(numpy.sort(each), each, side) for side in ("left", "right")) for each in (one, other)
    ]
    return float(numpy.corrcoef(ranks)[0, 1])


def _request(example: Example) -> EngineRequest:
    split = example.prompt_length
    return EngineRequest("", example.tokens[:split], Sampling(0, split), example.length, output=example.tokens[split:])
