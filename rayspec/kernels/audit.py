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
    RecurrentState,
    SamplingMetadata,
)
from rayspec.kernels.kv_cache import MAX_CODES, KVCache
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.noise import noise_key
from rayspec.kernels.parity import one_line
from rayspec.kernels.reference import ReferenceKernels
from rayspec.kernels.reference_attention import dequantized
from rayspec.kernels.trial_inputs import random_terms
from rayspec.kernels.weight import Weight

logger = logging.getLogger("rayspec")

# The number of rows chooses the kernels of these operations.
_TILED_BY_ROWS = ("linear", "expert_linear", "attention")
_OPERATIONS = (
    *_TILED_BY_ROWS,
    "embed",
    "add_parts",
    "add_and_norm",
    "norm_heads",
    "rope_and_store",
    "activate",
    "rescale",
    "route",
    "mix",
    "delta_rule",
    "add_low_rank",
    "sample_into",
    "sample_shards",
    "summarise_into",
    "accept_into",
)

# Each entry is a temperature, a top-k, a top-p and the logarithm of a min-p. Shards cannot do top-p without top-k.
_SHARDED_TRUNCATIONS = [(0.7, 20, 0.9, -math.inf), (0.0, 0, 1.0, -math.inf), (1.3, 0, 1.0, -3.0)]
_TRUNCATIONS = [*_SHARDED_TRUNCATIONS, (1.0, 0, 0.8, -math.inf)]

# A value may differ from the reference kernel's by this share of its row's largest value.
_TOLERANCE = 0.02
# Rounding decides whether top-p keeps its last few tokens, so a row may differ in this many tokens.
_MAX_BORDERLINE_TOKENS = 3


class Audit:
    """While it is `running`, operations are checked against their references, and only clear their outputs.

    No fault raises an error, so that a rank's collectives are the same whatever it finds.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.problems: dict[str, str] = {}  # The keys are the names of operations.
        self._kernels = kernels
        self._reference = ReferenceKernels(kernels.device)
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
            # Deleting the instance's attributes uncovers the class's own again.
            for name in (*_OPERATIONS, "captures"):
                delattr(kernels, name)

    def _intercept(self, name: str, *arguments: Any) -> None:
        """Check an operation if this kind of call is new, and clear its outputs."""
        num_rows = len(arguments[-1]) if name in _TILED_BY_ROWS else 0
        kind = (name, num_rows, *map(_kind, arguments))
        if kind not in self._seen and name not in self.problems:
            self._seen.add(kind)
            try:
                self._check(name, arguments)
            except Exception as error:  # A compiler or a driver can raise anything.
                logger.exception("The kernel %s failed its check", name)
                self.problems[name] = one_line(error)

        num_outputs = 2 if name == "route" else 1
        for output in arguments[-num_outputs:]:
            if isinstance(output, Tensor):
                output.zero_()

    def _check(self, name: str, arguments: tuple[Any, ...]) -> None:
        device = self._kernels.device
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.manual_seed(0)
            ours = self._random_arguments(name, arguments)
        theirs = [self._for_reference(argument) for argument in ours]

        operation = getattr(type(self._kernels), name)
        operation(self._kernels, *ours)
        self._compare(name, ours, theirs)

    def _compare(self, name: str, ours: list[Any], theirs: list[Any]) -> None:
        """Run the reference kernel on `theirs`, and compare the results with those that are already in `ours`."""
        if name == "sample_shards":
            # With one rank, this is `sample_into` without the arguments `first_token` and `gather`.
            name = "sample_into"
            ours = ours[::2]
            theirs = theirs[::2]
        getattr(self._reference, name)(*theirs)

        if name == "sample_into":
            differs = ours[0].isfinite() != theirs[0].isfinite()
            is_borderline = differs & (differs.sum(1, keepdim=True) <= _MAX_BORDERLINE_TOKENS)
            ours[0] = torch.where(is_borderline, theirs[0], ours[0])
        for found, expected in zip(_tensors(ours), _tensors(theirs), strict=True):
            _require_close(found, expected)

    def _random_arguments(self, name: str, arguments: tuple[Any, ...]) -> list[Any]:
        """Return arguments of the same kinds, with random values that are valid for the operation."""
        randomised = [_randomised(argument) for argument in arguments]
        if name == "expert_linear":
            _, num_experts, _, chosen, _ = randomised
            chosen.random_(num_experts)
        elif name == "add_low_rank":
            terms, x, adapters, out = randomised
            terms = random_terms(terms.inputs, terms.widths, terms.dtype, self._kernels.device)
            return [terms, x, adapters.random_(4), out]
        elif name == "accept_into":
            sampled, tokens, _, _ = randomised
            sampled.random_(2)
            tokens.random_(2)
        elif name == "sample_into":
            logits, _, out = randomised
            return [logits, self._sampling_metadata(_TRUNCATIONS, len(logits)), out]
        elif name == "sample_shards":
            logits, *_, out = randomised
            return [logits, 0, self._sampling_metadata(_SHARDED_TRUNCATIONS, len(logits)), _gather_from_one_rank, out]
        return randomised

    def _sampling_metadata(self, truncations: list[tuple[float, int, float, float]], num_rows: int) -> Tensor:
        metadata = []
        for row in range(num_rows):
            truncation = truncations[row % len(truncations)]
            metadata.append(SamplingMetadata(*truncation, key=noise_key(0, row)))
        return self._kernels.pack_sampling_metadata(metadata)

    def _for_reference(self, value: Any) -> Any:
        if isinstance(value, Weight):
            return self._kernels.as_reference(value)
        if isinstance(value, KVCache):
            return value.map(torch.clone)
        if isinstance(value, RecurrentState):
            return RecurrentState(*(tensor.clone() for tensor in value.tensors()))
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point():
            return value.to(torch.float32, copy=True)
        return value.clone()


def _gather_from_one_rank(tensor: Tensor) -> Tensor:
    return tensor[None]


def _kind(value: Any) -> object:
    """Return all of an argument that can choose a kernel's variant, besides its number of rows."""
    if isinstance(value, Tensor):
        num_columns = value.shape[-1] if value.dim() > 1 else 0
        return value.dtype, value.dim(), num_columns, value.is_contiguous()
    if isinstance(value, LowRank):
        return value.widths, value.dtype
    if isinstance(value, Weight | KVCache | AttentionParameters | RecurrentState | DeltaWeights):
        return tuple(_kind(getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, AttentionMetadata) or callable(value):
        return None
    return value


def _randomised(value: Any) -> Any:
    """Return a copy of an argument in which the activations are random. Weights and indices keep their values."""
    if isinstance(value, KVCache):
        return _random_cache(value)
    if isinstance(value, RecurrentState):
        # The values are small, so that the replay of made-up rows stays finite.
        *floats, settled = value.tensors()
        tensors = [torch.rand_like(tensor) / 16 for tensor in floats]
        tensors.append(settled.clone())
        return RecurrentState(*tensors)
    if not isinstance(value, Tensor):
        return value
    if not value.is_floating_point():
        return value.clone()

    # A view of some columns of a matrix keeps its stride and its alignment.
    if value.dim() == 2 and value.stride(0) > value.shape[1] > 0:
        first_column = int(value.storage_offset()) % value.stride(0)
        matrix = value.new_empty(len(value), value.stride(0)).normal_()
        return matrix[:, first_column : first_column + value.shape[1]]
    return torch.randn_like(value)


def _random_cache(like: KVCache) -> KVCache:
    if like.key_scales is None:
        return like.map(torch.randn_like)

    max_code = MAX_CODES[like.keys.dtype]
    return KVCache(
        keys=torch.randint_like(like.keys, -max_code, max_code + 1),
        values=torch.randint_like(like.values, -max_code, max_code + 1),
        key_scales=(1 + torch.rand_like(like.key_scales)) / max_code,
        value_scales=(1 + torch.rand_like(like.key_scales)) / max_code,
        borrowed=like.borrowed,
    )


def _tensors(arguments: list[Any]) -> Iterator[Tensor]:
    """Yield the tensors that an operation could have written to."""
    for argument in arguments:
        if isinstance(argument, KVCache):
            yield from dequantized(argument)
        elif isinstance(argument, RecurrentState):
            yield from argument.tensors()
        elif isinstance(argument, Tensor) and argument.numel():
            yield argument


def _require_close(found: Tensor, expected: Tensor) -> None:
    is_wrong = found != expected
    if found.is_floating_point():
        found = found.float()
        expected = expected.float()
        largest = expected.nan_to_num(nan=0, posinf=0, neginf=0).abs().amax(-1, keepdim=True)
        if found.shape[-1] < 16:
            largest = largest.clamp_min(1.0)  # In so short a row, all the values may be near zero.

        is_close = (found - expected).abs() <= _TOLERANCE * largest
        both_are_nan = found.isnan() & expected.isnan()
        is_wrong &= ~is_close & ~both_are_nan

    num_wrong = int(is_wrong.sum())
    if num_wrong:
        raise ArithmeticError(f"{num_wrong} values of a {list(found.shape)} tensor differ from the reference kernel's")
