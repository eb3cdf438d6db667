"""Checks the very calls that a model makes, and so the very binaries that will serve it.

Triton compiles a variant of a kernel for each set of types, constants and alignments. Inputs made up for a check
would miss most of them. So each kind of call is caught as the model makes it, and is tried on random activations of
the same shapes, with the model's own weights.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rayspec.kernels.interface import (
    AttentionMetadata,
    AttentionParameters,
    DeltaWeights,
    Kernels,
    KVCache,
    RecurrentState,
    SamplingMetadata,
    Weight,
)
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.noise import noise_key
from rayspec.kernels.parity import one_line, random_terms
from rayspec.kernels.reference import ReferenceKernels

logger = logging.getLogger("rayspec")

_BY_ROWS = ("linear", "expert_linear", "attention")  # the number of rows chooses their kernels
_OPERATIONS = (
    *_BY_ROWS,
    *("embed", "add_parts", "add_and_norm", "norm_heads", "rope_and_store", "activate", "rescale"),
    *("route", "mix", "delta_rule", "add_low_rank"),
    *("sample_into", "sample_shards", "summarise_into", "accept_into"),
)
_TRUNCATIONS = [(0.7, 20, 0.9, -math.inf), (0.0, 0, 1.0, -math.inf), (1.3, 0, 1.0, -3.0), (1.0, 0, 0.8, -math.inf)]
_TOLERANCE = 0.02  # of a row's largest value


class Audit:
    """While it is `running`, operations are checked against their references, and only clear their outputs.

    No fault raises an error, so that a rank's collectives are the same whatever it finds.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.problems: dict[str, str] = {}  # by operation
        self._kernels, self._reference = kernels, ReferenceKernels(kernels.device)
        self._seen: set[object] = set()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        kernels = self._kernels
        for name in _OPERATIONS:
            setattr(kernels, name, functools.partial(self._intercept, name))
        kernels.captures = False
        try:
            yield
        finally:
            for name in *_OPERATIONS, "captures":
                delattr(kernels, name)

    def _intercept(self, name: str, *arguments: Any) -> None:
        rows = len(arguments[-1]) if name in _BY_ROWS else 0
        kind = name, rows, *(_kind(each) for each in arguments)
        if kind not in self._seen and name not in self.problems:
            self._seen.add(kind)
            try:
                self._check(name, arguments)
            except Exception as error:  # a compiler or a driver can raise anything
                logger.exception("The kernel %s failed its check", name)
                self.problems[name] = one_line(error)
        for each in arguments[-2:] if name == "route" else arguments[-1:]:
            if isinstance(each, Tensor):
                each.zero_()

    def _check(self, name: str, arguments: tuple[Any, ...]) -> None:
        with torch.random.fork_rng([self._kernels.device] * (self._kernels.device.type == "cuda")):
            torch.manual_seed(0)
            ours = self._random_arguments(name, arguments)
        theirs = [self._for_reference(each) for each in ours]
        getattr(type(self._kernels), name)(self._kernels, *ours)
        self._compare(name, ours, theirs)

    def _compare(self, name: str, ours: list[Any], theirs: list[Any]) -> None:
        if name == "sample_shards":
            name, ours, theirs = "sample_into", ours[::2], theirs[::2]
        getattr(self._reference, name)(*theirs)
        if name == "sample_into":  # the last tokens that top-p keeps can be a matter of rounding
            differs = ours[0].isfinite() != theirs[0].isfinite()
            ours[0] = torch.where(differs & (differs.sum(1, keepdim=True) <= 3), theirs[0], ours[0])
        for found, expected in zip(_tensors(ours), _tensors(theirs), strict=True):
            _require_close(found, expected)

    def _random_arguments(self, name: str, arguments: tuple[Any, ...]) -> list[Any]:
        given = [_randomised(each) for each in arguments]
        if name == "expert_linear":
            given[3].random_(given[1])
        elif name == "add_low_rank":
            given[0] = random_terms(given[0].inputs, given[0].widths, given[0].dtype, self._kernels.device)
            given[2].random_(4)
        elif name == "accept_into":
            given[0].random_(2), given[1].random_(2)
        elif name in ("sample_into", "sample_shards"):
            kinds = _TRUNCATIONS if name == "sample_into" else _TRUNCATIONS[:-1]
            draws = self._kernels.draws(
                [SamplingMetadata(*kinds[n % len(kinds)], key=noise_key(0, n)) for n in range(len(given[0]))]
            )
            given[1:-1] = [draws] if name == "sample_into" else [0, draws, lambda own: own[None]]
        return given

    def _for_reference(self, value: Any) -> Any:
        if isinstance(value, Weight):
            return self._kernels.as_reference(value)
        if isinstance(value, KVCache):
            return KVCache(value.keys.clone(), value.values.clone(), value.borrowed)
        if isinstance(value, RecurrentState):
            return RecurrentState(*(each.clone() for each in value.tensors()))
        if isinstance(value, Tensor):
            return value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)
        return value


def _kind(value: Any) -> object:
    """All of an argument that can choose a kernel's variant, besides its number of rows."""
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.shape[-1] if value.dim() > 1 else 0, value.is_contiguous()
    if isinstance(value, LowRank):
        return value.widths, value.dtype
    if isinstance(value, Weight | KVCache | AttentionParameters | RecurrentState | DeltaWeights):
        return tuple(_kind(getattr(value, each.name)) for each in dataclasses.fields(value))
    return None if isinstance(value, AttentionMetadata) or callable(value) else value


def _randomised(value: Any) -> Any:
    if isinstance(value, KVCache):
        return KVCache(torch.randn_like(value.keys), torch.randn_like(value.values), value.borrowed)
    if isinstance(value, RecurrentState):  # small, so that the replay of made-up rows stays finite
        return RecurrentState(*[torch.rand_like(each) / 16 for each in value.tensors()[:3]] + [value.settled.clone()])
    if not isinstance(value, Tensor):
        return value
    if not value.is_floating_point():
        return value.clone()
    if value.dim() == 2 and value.stride(0) > value.shape[1] > 0:  # some columns of a matrix keep their alignment
        first = int(value.storage_offset()) % value.stride(0)
        return value.new_empty(len(value), value.stride(0)).normal_()[:, first : first + value.shape[1]]
    return torch.randn_like(value)


def _tensors(arguments: list[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, KVCache):
            yield from (each.keys, each.values)
        elif isinstance(each, RecurrentState):
            yield from each.tensors()
        elif isinstance(each, Tensor) and each.numel():
            yield each


def _require_close(found: Tensor, expected: Tensor) -> None:
    wrong = found != expected
    if found.is_floating_point():
        found, expected = found.float(), expected.float()
        least = float(found.shape[-1] < 16)  # a few values may all be near zero
        slack = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True).clamp_min(least)
        wrong &= ~((found - expected).abs() <= slack) & ~(found.isnan() & expected.isnan())
    if count := int(wrong.sum()):
        raise ArithmeticError(f"{count} values of a {list(found.shape)} tensor differ from the reference kernel's")
