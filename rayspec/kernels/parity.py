"""Compares each operation of a back end with its reference kernel, on small random inputs."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU, SIGMOID, SILU, Activation
from rayspec.kernels.interface import (
    AttentionMetadata,
    AttentionParameters,
    DeltaWeights,
    Kernels,
    KVCache,
    SamplingMetadata,
)
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.noise import noise_key
from rayspec.kernels.quantized import BITS, FP4_GROUP, Quantized
from rayspec.kernels.reference import ReferenceKernels
from rayspec.protocol import BLOCK_SIZE, blocks_for

logger = logging.getLogger("rayspec")

_TREE = (0, 0, 0b1, 0b1, 0b101, 0b1010)  # as skips: the parents of the rows after the first are 0, 0, 1, 2 and 4
_PATH = [35, 37, 39, 40]  # the rows from that tree's root to its last node


@dataclass(slots=True, frozen=True)
class Trial:
    """The types and shapes to try. The defaults fill no tile evenly."""

    dtype: torch.dtype
    storages: tuple[str, ...] = ("plain", "drafter", "int4", "int4 reordered", "fp4", "fp8", "int8")
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 24
    context: int = 300
    experts: bool = True
    recurrent: tuple[int, int, int, int] | None = (2, 4, 12, 40)  # see `RecurrentState.shape`


class _Inputs:
    """Makes random inputs that are the same for every back end."""

    def __init__(self, kernels: Kernels, trial: Trial) -> None:
        self.kernels, self.trial = kernels, trial
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.kernels.device)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.kernels.device)

    def blank(self, *shape: int) -> Tensor:
        return torch.full(shape, math.nan, device=self.kernels.device)

    def matrix(self, storage: str, outputs: int, inputs: int) -> Tensor | Quantized:
        if storage in ("plain", "drafter"):
            return (self.normal(outputs, inputs) / inputs**0.5).to(self.trial.dtype)
        if not storage.startswith("int4"):
            size, values = FP4_GROUP if storage == "fp4" else 128, self.below(2 ** BITS[storage], outputs, inputs - 32)
            scales = self.normal(outputs, inputs // size) / 99 / inputs**0.5
            scales = (self.below(4, *scales.shape) + 118).byte() if storage == "fp4" else scales
            values[(values & 127 == 127) & (storage == "fp8")] = 1  # in place of NaN
            return Quantized(values.byte(), scales, None, torch.arange(inputs - 32) // size, storage, self.trial.dtype)
        groups = (
            torch.arange(inputs)
            if storage == "int4"
            else torch.randperm(inputs, generator=self.generator)[: inputs - 5]
        ) // 128
        scales = (self.normal(outputs, inputs // 128) / 6 / inputs**0.5).to(self.trial.dtype)
        return Quantized(
            self.below(16, outputs, len(groups)).byte(), scales, self.below(16, *scales.shape).byte(), groups
        )

    def paged(self) -> tuple[Tensor, KVCache, AttentionMetadata]:
        """Make the inputs of attention: two chains and a tree in shuffled blocks, with NaN in the unwritten slots."""
        trial, device = self.trial, self.kernels.device
        runs = [(0, 35), (trial.context - len(_TREE), len(_TREE)), (trial.context // 2, 1)]
        each = blocks_for(max(trial.context, 35))
        tables = torch.randperm(3 * each, generator=self.generator)
        dtype = torch.float32 if trial.dtype == torch.float32 else torch.float16
        cache = self.kernels.kv_cache(1, 3 * each, trial.kv_heads, trial.head_size, dtype).layer(0)
        cache.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
        for number, (start, _) in enumerate(runs):
            earlier = torch.arange(start)
            blocks, slots = tables[number * each + earlier // BLOCK_SIZE].to(device), (earlier % BLOCK_SIZE).to(device)
            cache.keys[blocks, :, :, slots] = self.normal(start, trial.kv_heads, trial.head_size).to(dtype)
            cache.values[blocks, :, slots] = self.normal(start, trial.kv_heads, cache.values.shape[-1]).to(dtype)
        rows = [(start + n, number * each, n) for number, (start, count) in enumerate(runs) for n in range(count)]
        positions, starts, offsets = (column.int().to(device) for column in torch.tensor(rows).T)
        tree_masks = torch.tensor([0] * 35 + [*_TREE, 0], dtype=torch.int32, device=device)
        positions[35:-1] -= torch.tensor([mask.bit_count() for mask in _TREE], device=device)
        layout = AttentionMetadata(positions, tree_masks, starts, offsets, tables.int().to(device))
        return self.normal(len(rows), (trial.heads + 2 * trial.kv_heads) * trial.head_size), cache, layout


Results = list[Tensor]


def _linear(given: _Inputs) -> Results:
    results = []
    for storage in given.trial.storages:
        weight = given.kernels.weight(given.matrix(storage, 72, 1152), given.normal(72), int8=storage == "drafter")
        x, outs = given.normal(70, weight.inputs), [given.blank(rows, 72) for rows in (70, 40, 3)]
        for out in outs:
            given.kernels.linear(weight, x[: len(out)], out)
        if given.kernels.invariant and not all(torch.equal(out, outs[0][: len(out)]) for out in outs):
            raise ArithmeticError(f"a row's result with {storage} weights changes with the batch")
        results.append(outs[0])
    return results


def random_terms(inputs: int, widths: Sequence[int], dtype: torch.dtype, device: torch.device) -> LowRank:
    """Adapters 1 and 3, of ranks that fill no tile evenly. The latter leaves the second part alone."""
    terms, generator = LowRank(inputs, widths, dtype, device), torch.Generator().manual_seed(0)

    def factor(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=generator) / rows**0.5

    for adapter, rank, skipped in (1, 5, None), (3, 40, 1):
        parts = (part for part in range(len(widths)) if part != skipped)
        terms.put(adapter, {part: (factor(inputs, rank), factor(rank, widths[part])) for part in parts})
    return terms


def _add_low_rank(given: _Inputs) -> Results:
    terms = random_terms(300, (150, 20, 33), given.trial.dtype, given.kernels.device)
    x, adapters, before = given.normal(37, 300), given.below(4, 37).int(), given.normal(37, 203)
    outs = [before[first:].clone() for first in (0, 30)]
    for out in outs:
        given.kernels.add_low_rank(terms, x[-len(out) :].clone(), adapters[-len(out) :].clone(), out)
    if not torch.equal(outs[0][adapters == 0], before[adapters == 0]):
        raise ArithmeticError("a row without an adapter has changed")
    if given.kernels.invariant and not torch.equal(outs[0][30:], outs[1]):
        raise ArithmeticError("a row's result changes with the batch")
    return outs


def _expert_linear(given: _Inputs) -> Results:
    results = []
    for storage in given.trial.storages:
        weight = given.kernels.weight(given.matrix(storage, 4 * 64, 256), given.normal(256), int8=storage == "drafter")
        for rows in 30, 60:  # each row for both its choices, and then a row for each
            results.append(given.blank(60, 50))
            given.kernels.expert_linear(
                weight, 4, given.normal(rows, weight.inputs), given.below(3, 30, 2).int(), results[-1]
            )
    return results


def _route(given: _Inputs) -> Results:
    results = []
    for normalise in False, True:
        results += [given.below(1, 5, 3).int(), given.blank(5, 3)]
        given.kernels.route(given.normal(5, 11), normalise, given.normal(11) if normalise else None, *results[-2:])
    return results


def _mix(given: _Inputs) -> Results:
    outs = [given.blank(2, 70), given.blank(2, 70)]
    for shared, out in zip(((None, None), (given.normal(2, 70), given.normal(2, 1))), outs, strict=True):
        given.kernels.mix(given.normal(6, 70), given.normal(2, 3), *shared, out)
    return outs


def _add_and_norm(given: _Inputs) -> Results:
    residual, outs = given.normal(3, 75), [given.blank(3, 75), given.blank(3, 75)]
    for update, out in zip((None, given.normal(3, 75)), outs, strict=True):
        given.kernels.add_and_norm(residual, update, given.normal(75), 1e-5, out)
    given.kernels.add_and_norm(residual, given.normal(3, 75), None, 1e-5, residual)
    return [residual, *outs]


def _norm_heads(given: _Inputs) -> Results:
    trial = given.trial
    qkv = given.normal(3, (trial.heads + 2 * trial.kv_heads) * trial.head_size)
    given.kernels.norm_heads(qkv, given.normal(trial.heads + trial.kv_heads, trial.head_size), 1e-6)
    return [qkv]


def _activate(given: _Inputs) -> Results:
    results = []
    for activation in SILU, GELU, SIGMOID, Activation(1.702, shift=1, limit=7):
        gate, up = 4 * given.normal(3, 2 * 1030), 4 * given.normal(3, 1033)
        given.kernels.activate(gate[:, 1030:], up[:, :1030], activation, out := given.blank(3, 1030))
        results.append(out)
    return results


def _rescale(given: _Inputs) -> Results:
    results = [40 * given.normal(3, 1030), 40 * given.normal(3, 1030)]
    for cap, x in zip((0, 30), results, strict=True):
        given.kernels.rescale(0.7, cap, x)
    return results


def _rope_and_store(given: _Inputs) -> Results:
    trial, results = given.trial, []
    for rotated, borrowed in (trial.head_size, False), (trial.head_size // 4, False), (0, False), (4, True):
        qkv, cache, layout = given.paged()
        qkv = qkv[:, : trial.heads * trial.head_size].contiguous() if borrowed else qkv
        cache = KVCache(cache.keys, cache.values, borrowed)
        given.kernels.rope_and_store(qkv, given.normal(trial.context + 35, rotated), cache, layout)
        results += [qkv, cache.keys, cache.values[..., : trial.head_size]]
    return results


def _delta_rule(given: _Inputs) -> Results:
    """Two sequences run whole, and then in passes whose last rows are wrong and are rolled back."""
    assert given.trial.recurrent
    state, heads = given.kernels.recurrent_state(1, 5, *given.trial.recurrent).layer(0), given.trial.recurrent[1]
    for each in state.tensors()[:3]:
        each.fill_(math.nan)
    channels, width = state.inputs.shape[-1], heads * given.trial.recurrent[3]
    weights = DeltaWeights(given.normal(4, channels), -given.normal(heads).exp() / 4, given.normal(heads))
    qkv, gates = given.normal(2, 30, channels + 16), 3 * given.normal(2, 30, 2 * heads)

    def run(pages: list[int], start: int, settled: int, right: int, end: int) -> Tensor:
        offsets, out = torch.arange(end - start).repeat(2), given.blank(2 * (end - start), width)
        tables = torch.tensor([[page, settled, end] for page in pages]).flatten()
        fields = offsets + start, 0 * offsets, torch.tensor([0, 3]).repeat_interleave(end - start), offsets, tables
        own = torch.cat([qkv[:, start:right], -qkv[:, right:end]], dim=1).flatten(0, 1)
        layout = AttentionMetadata(*(each.to(given.kernels.device, torch.int32) for each in fields))
        given.kernels.delta_rule(own, gates[:, start:end].flatten(0, 1).contiguous(), weights, state, layout, out)
        return out.view(2, -1, width)[:, : right - start]

    whole = run([3, 1], 0, 30, 30, 30)
    parts = (0, 0, 1, 3), (1, 1, 2, 2), (2, 4, 6, 25), (6, 5, 25, 26), (25, 27, 30, 30)
    pieces = torch.cat([run([0, 4], *part) for part in parts], dim=1)
    if given.kernels.invariant and not torch.equal(pieces, whole):
        raise ArithmeticError("a row's result changes with the chunks, or after a rollback")
    return [whole, pieces, state.matrices[[3, 1]]]


def _attention(given: _Inputs) -> Results:
    (qkv, cache, layout), trial, results = given.paged(), given.trial, []
    rotations = given.normal(trial.context + 35, trial.head_size).clamp(-1, 1)
    ReferenceKernels(given.kernels.device).rope_and_store(qkv, rotations, cache, layout)
    scored = AttentionParameters(window=20, scale=0.3, cap=2.5, sinks=given.normal(trial.heads))
    for reach in AttentionParameters(), scored, AttentionParameters(window=2), AttentionParameters(lowest=1):
        given.kernels.attention(qkv, cache, layout, reach, out := given.blank(len(qkv), trial.heads * trial.head_size))
        results.append(out[layout.positions >= reach.lowest])
        if given.kernels.invariant and not torch.equal(out[_PATH], _attend_as_chain(given, qkv, cache, layout, reach)):
            raise ArithmeticError("a path through a tree gives other results than a chain of its tokens")
    queries = qkv[:, : out.shape[1]].contiguous()
    given.kernels.attention(
        queries, KVCache(cache.keys, cache.values, True), layout, AttentionParameters(), out := given.blank(*out.shape)
    )
    return [*results, out]


def _attend_as_chain(
    given: _Inputs, qkv: Tensor, cache: KVCache, layout: AttentionMetadata, reach: AttentionParameters
) -> Tensor:
    """Run the rows of `_PATH` alone, on a copy of the cache in which they have the slots of their positions."""
    positions, starts, offsets = layout.positions[_PATH], layout.table_starts[_PATH], layout.offsets[: len(_PATH)]
    own = positions[0] + layout.offsets[_PATH]
    slots = (
        layout.tables[starts + each // BLOCK_SIZE].long() * BLOCK_SIZE + each % BLOCK_SIZE for each in (own, positions)
    )
    given.kernels.move_slots(copy := KVCache(cache.keys[None].clone(), cache.values[None].clone()), *slots)
    out = given.blank(len(_PATH), given.trial.heads * given.trial.head_size)
    chain = AttentionMetadata(positions, 0 * offsets, starts, offsets, layout.tables)
    given.kernels.attention(qkv[_PATH], copy.layer(0), chain, reach, out)
    return out


def _sample_into(given: _Inputs) -> Results:
    settings = [
        (0, 0, 1, -math.inf),
        (1, 0, 1, -math.inf),
        (0.7, 40, 0.9, -math.inf),
        (1.3, 0, 1, -3),
        (1, 0, 1, -math.inf),
    ]
    logits = 3 * given.normal(len(settings), 5000)
    logits[:, ::7], logits[-1] = -math.inf, -math.inf
    tokens = given.kernels.sample(
        logits, [SamplingMetadata(*each, noise_key(5, row)) for row, each in enumerate(settings)]
    )
    return [torch.tensor(tokens), logits[:-1].view(torch.int32)]  # the noisy scores, bit for bit


def _summarise_into(given: _Inputs) -> Results:
    logits = 3 * given.normal(3, 5000)
    logits[:, ::7] = -math.inf
    given.kernels.summarise_into(logits, out := given.blank(3, 3))
    return [out]


def _likeliest(given: _Inputs) -> Results:
    scores = 3 * given.normal(4, 5001)
    scores[:, ::7], scores[2, 3:], scores[3] = -math.inf, -math.inf, -math.inf
    return list(given.kernels.likeliest(scores, 4))


_EXPERT_CASES = (_expert_linear, _route, _mix)
_CASES = (
    _linear,
    _add_low_rank,
    _add_and_norm,
    _norm_heads,
    _activate,
    _rescale,
    _rope_and_store,
    _attention,
    _sample_into,
    _summarise_into,
    _likeliest,
)


def disagreements(kernels: Kernels, trial: Trial) -> dict[str, str | None]:
    """Compare each operation with its reference, and return what is wrong with it, or None, by name."""
    cases = _CASES + _EXPERT_CASES * trial.experts + (_delta_rule,) * bool(trial.recurrent)
    return {case.__name__.lstrip("_"): _disagreement(case, kernels, trial) for case in cases}


def _disagreement(case: Callable[[_Inputs], Results], kernels: Kernels, trial: Trial) -> str | None:
    expected = case(_Inputs(ReferenceKernels(kernels.device, kernels.activations), trial))
    tolerance = {
        torch.float32: 5e-3 if "drafter" in trial.storages else 1e-4,
        torch.float16: 1e-2,
        torch.bfloat16: 5e-2,
    }[trial.dtype]
    try:
        for ours, theirs in zip(case(_Inputs(kernels, trial)), expected, strict=True):
            slack = tolerance if ours.is_floating_point() else 0
            torch.testing.assert_close(ours, theirs, atol=slack, rtol=slack, equal_nan=True)
    except Exception as error:  # a compiler or a driver can raise anything
        logger.info("A kernel has failed its check.", exc_info=True)
        return one_line(error)
    return None


def one_line(error: Exception, length: int = 300) -> str:
    """Describe the error of a failed check, which may be a compiler's pages."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:length]
