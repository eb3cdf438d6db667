"""Compares each operation of a back end with its reference kernel, on small random inputs."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from rayspec.kernels.activation import GELU, SIGMOID, SILU, Activation
from rayspec.kernels.interface import AttentionMetadata, AttentionParameters, DeltaWeights, Kernels, SamplingMetadata
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.noise import noise_key
from rayspec.kernels.reference import ReferenceKernels
from rayspec.kernels.reference_attention import dequantized
from rayspec.kernels.trial_inputs import PREFILL_ROWS, TREE_PATH, Trial, TrialInputs, random_terms
from rayspec.protocol import BLOCK_SIZE

logger = logging.getLogger("rayspec")


# Each case below runs one operation, and returns the tensors that are to match the reference kernel's.
Results = list[Tensor]


def _linear(given: TrialInputs) -> Results:
    results = []
    for storage in given.trial.storages:
        weight = given.weight(storage, outputs=72, inputs=1152)
        x = given.normal(70, weight.inputs)
        outs = [given.blank(rows, 72) for rows in (70, 40, 3)]
        for out in outs:
            given.kernels.linear(weight, x[: len(out)], out)

        whole = outs[0]
        if given.kernels.invariant and not all(torch.equal(out, whole[: len(out)]) for out in outs):
            raise ArithmeticError(f"a row's result with {storage} weights changes with the batch")
        results.append(whole)
    return results


def _add_low_rank(given: TrialInputs) -> Results:
    terms = random_terms(300, (150, 20, 33), given.trial.dtype, given.kernels.device)
    x = given.normal(37, 300)
    adapters = given.below(4, 37).int()
    before = given.normal(37, 203)

    whole = before.clone()
    given.kernels.add_low_rank(terms, x.clone(), adapters.clone(), whole)
    last_rows = before[30:].clone()
    given.kernels.add_low_rank(terms, x[30:].clone(), adapters[30:].clone(), last_rows)

    if not torch.equal(whole[adapters == 0], before[adapters == 0]):
        raise ArithmeticError("a row without an adapter has changed")
    if given.kernels.invariant and not torch.equal(whole[30:], last_rows):
        raise ArithmeticError("a row's result changes with the batch")
    return [whole, last_rows]


def _expert_linear(given: TrialInputs) -> Results:
    num_experts = 4
    results = []
    for storage in given.trial.storages:
        weight = given.weight(storage, outputs=num_experts * 64, inputs=256)
        # First one row of x serves both of its choices, and then each choice has its own row.
        for rows in 30, 60:
            x = given.normal(rows, weight.inputs)
            chosen = given.below(3, 30, 2).int()
            out = given.blank(60, 50)
            given.kernels.expert_linear(weight, num_experts, x, chosen, out)
            results.append(out)
    return results


def _route(given: TrialInputs) -> Results:
    results = []
    for normalise in False, True:
        chosen = given.below(1, 5, 3).int()
        shares = given.blank(5, 3)
        logits = given.normal(5, 11)
        scales = given.normal(11) if normalise else None
        given.kernels.route(logits, normalise, scales, chosen, shares)
        results += [chosen, shares]
    return results


def _mix(given: TrialInputs) -> Results:
    shared_expert = given.normal(2, 70)
    gates = given.normal(2, 1)
    without_shared = given.blank(2, 70)
    with_shared = given.blank(2, 70)
    given.kernels.mix(given.normal(6, 70), given.normal(2, 3), None, None, without_shared)
    given.kernels.mix(given.normal(6, 70), given.normal(2, 3), shared_expert, gates, with_shared)
    return [without_shared, with_shared]


def _add_and_norm(given: TrialInputs) -> Results:
    residual = given.normal(3, 75)
    update = given.normal(3, 75)
    only_normed = given.blank(3, 75)
    added_and_normed = given.blank(3, 75)
    given.kernels.add_and_norm(residual, None, given.normal(75), 1e-5, only_normed)
    given.kernels.add_and_norm(residual, update, given.normal(75), 1e-5, added_and_normed)
    given.kernels.add_and_norm(residual, given.normal(3, 75), None, 1e-5, residual)
    return [residual, only_normed, added_and_normed]


def _norm_heads(given: TrialInputs) -> Results:
    trial = given.trial
    qkv = given.qkv(3)
    given.kernels.norm_heads(qkv, given.normal(trial.heads + trial.kv_heads, trial.head_size), 1e-6)
    return [qkv]


def _activate(given: TrialInputs) -> Results:
    width = 1030
    results = []
    for activation in SILU, GELU, SIGMOID, Activation(1.702, shift=1, limit=7):
        # Both inputs are some columns of a wider matrix.
        gate = (4 * given.normal(3, 2 * width))[:, width:]
        up = (4 * given.normal(3, width + 3))[:, :width]
        out = given.blank(3, width)
        given.kernels.activate(gate, up, activation, out)
        results.append(out)
    return results


def _rescale(given: TrialInputs) -> Results:
    results = []
    for cap in 0, 30:
        x = 40 * given.normal(3, 1030)
        given.kernels.rescale(0.7, cap, x)
        results.append(x)
    return results


def _rope_and_store(given: TrialInputs) -> Results:
    trial = given.trial
    results = []
    for rotary_dim, borrowed in (trial.head_size, False), (trial.head_size // 4, False), (0, False), (4, True):
        qkv, cache, metadata = given.paged()
        if borrowed:
            qkv = qkv[:, : trial.heads * trial.head_size].contiguous()
            cache = cache.as_borrowed()
        rotations = given.normal(trial.context + PREFILL_ROWS, rotary_dim)
        given.kernels.rope_and_store(qkv, rotations, cache, metadata)
        results += [qkv, *dequantized(cache)]
    return results


def _delta_rule(given: TrialInputs) -> Results:
    """Run two sequences whole, and then in passes whose last rows are wrong and are rolled back."""
    assert given.trial.recurrent
    _, num_heads, _, value_size = given.trial.recurrent
    width = num_heads * value_size
    state = given.kernels.recurrent_state(1, 5, *given.trial.recurrent).layer(0)
    for tensor in state.tensors():
        if tensor.is_floating_point():
            tensor.fill_(math.nan)

    channels = state.inputs.shape[-1]
    weights = DeltaWeights(given.normal(4, channels), -given.normal(num_heads).exp() / 4, given.normal(num_heads))
    qkv = given.normal(2, 30, channels + 16)
    gates = 3 * given.normal(2, 30, 2 * num_heads)

    def run(state_slots: list[int], start: int, settled: int, first_wrong: int, end: int) -> Tensor:
        """Run both sequences from `start` to `end`, and return the results of the rows before `first_wrong`."""
        num_rows = end - start
        offsets = torch.arange(num_rows).repeat(2)
        table_starts = torch.tensor([0, 3]).repeat_interleave(num_rows)
        tables = torch.tensor([[slot, settled, end] for slot in state_slots]).flatten()
        fields = (offsets + start, torch.zeros_like(offsets), table_starts, offsets, tables)
        metadata = AttentionMetadata(*(field.to(given.kernels.device, torch.int32) for field in fields))

        pass_qkv = torch.cat([qkv[:, start:first_wrong], -qkv[:, first_wrong:end]], dim=1).flatten(0, 1)
        pass_gates = gates[:, start:end].flatten(0, 1).contiguous()
        out = given.blank(2 * num_rows, width)
        given.kernels.delta_rule(pass_qkv, pass_gates, weights, state, metadata, out)
        return out.view(2, -1, width)[:, : first_wrong - start]

    whole = run([3, 1], start=0, settled=30, first_wrong=30, end=30)
    passes = [(0, 0, 1, 3), (1, 1, 2, 2), (2, 4, 6, 25), (6, 5, 25, 26), (25, 27, 30, 30)]
    pieces = torch.cat([run([0, 4], *positions) for positions in passes], dim=1)
    if given.kernels.invariant and not torch.equal(pieces, whole):
        raise ArithmeticError("a row's result changes with the chunks, or after a rollback")
    return [whole, pieces, state.matrices[[3, 1]]]


def _attention(given: TrialInputs) -> Results:
    trial = given.trial
    width = trial.heads * trial.head_size
    qkv, cache, metadata = given.paged()
    rotations = given.normal(trial.context + PREFILL_ROWS, trial.head_size).clamp(-1, 1)
    ReferenceKernels(given.kernels.device).rope_and_store(qkv, rotations, cache, metadata)

    results = []
    for parameters in (
        AttentionParameters(),
        AttentionParameters(window=20, scale=0.3, cap=2.5, sinks=given.normal(trial.heads)),
        AttentionParameters(window=2),
        AttentionParameters(lowest=1),
    ):
        out = given.blank(len(qkv), width)
        given.kernels.attention(qkv, cache, metadata, parameters, out)
        results.append(out[metadata.positions >= parameters.lowest])
        if given.kernels.invariant:
            as_chain = _attend_as_chain(given, qkv, cache, metadata, parameters)
            if not torch.equal(out[TREE_PATH], as_chain):
                raise ArithmeticError("a path through a tree gives other results than a chain of its tokens")

    # A layer that borrows another layer's cache has only queries.
    queries = qkv[:, :width].contiguous()
    out = given.blank(len(qkv), width)
    given.kernels.attention(queries, cache.as_borrowed(), metadata, AttentionParameters(), out)
    return [*results, out]


def _attend_as_chain(
    given: TrialInputs, qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters
) -> Tensor:
    """Run the rows of `TREE_PATH` alone, on a copy of the cache in which each row has the slot of its position."""
    positions = metadata.positions[TREE_PATH]
    table_starts = metadata.table_starts[TREE_PATH]

    def cache_slots(sequence_slots: Tensor) -> Tensor:
        blocks = metadata.tables[table_starts + sequence_slots // BLOCK_SIZE].long()
        return blocks * BLOCK_SIZE + sequence_slots % BLOCK_SIZE

    copy = cache.map(lambda tensor: tensor[None].clone())
    tree_slots = positions[0] + metadata.offsets[TREE_PATH]
    given.kernels.move_slots(copy, sources=cache_slots(tree_slots), destinations=cache_slots(positions))

    offsets = metadata.offsets[: len(TREE_PATH)]
    chain = AttentionMetadata(positions, torch.zeros_like(offsets), table_starts, offsets, metadata.tables)
    out = given.blank(len(TREE_PATH), given.trial.heads * given.trial.head_size)
    given.kernels.attention(qkv[TREE_PATH], copy.layer(0), chain, parameters, out)
    return out


def _sample_into(given: TrialInputs) -> Results:
    # Each entry is a temperature, a top-k, a top-p and the logarithm of a min-p. The last row allows no token.
    settings = [
        (0, 0, 1, -math.inf),
        (1, 0, 1, -math.inf),
        (0.7, 40, 0.9, -math.inf),
        (1.3, 0, 1, -3),
        (1, 0, 1, -math.inf),
    ]
    logits = 3 * given.normal(len(settings), 5000)
    logits[:, ::7] = -math.inf
    logits[-1] = -math.inf
    metadata = [SamplingMetadata(*setting, noise_key(5, row)) for row, setting in enumerate(settings)]
    tokens = given.kernels.sample(logits, metadata)

    # Sampling leaves the noisy scores in the logits. As integers, they are compared bit for bit.
    return [torch.tensor(tokens), logits[:-1].view(torch.int32)]


def _summarise_into(given: TrialInputs) -> Results:
    logits = 3 * given.normal(3, 5000)
    logits[:, ::7] = -math.inf
    out = given.blank(3, 3)
    given.kernels.summarise_into(logits, out)
    return [out]


def _likeliest(given: TrialInputs) -> Results:
    scores = 3 * given.normal(4, 5001)
    scores[:, ::7] = -math.inf
    scores[2, 3:] = -math.inf
    scores[3] = -math.inf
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
    cases = list(_CASES)
    if trial.experts:
        cases += _EXPERT_CASES
    if trial.recurrent:
        cases.append(_delta_rule)
    return {case.__name__.lstrip("_"): _disagreement(case, kernels, trial) for case in cases}


def _disagreement(case: Callable[[TrialInputs], Results], kernels: Kernels, trial: Trial) -> str | None:
    expected = case(TrialInputs(ReferenceKernels(kernels.device, kernels.activations), trial))
    try:
        found = case(TrialInputs(kernels, trial))
        for ours, theirs in zip(found, expected, strict=True):
            tolerance = _tolerance(trial) if ours.is_floating_point() else 0
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True)
    except Exception as error:  # A compiler or a driver can raise anything.
        logger.info("A kernel has failed its check.", exc_info=True)
        return one_line(error)
    return None


def _tolerance(trial: Trial) -> float:
    if trial.dtype == torch.bfloat16:
        return 5e-2
    if trial.dtype == torch.float16:
        return 1e-2
    # Attention rounds its queries and weights to integers too, or on a GPU to float16.
    if trial.quantized_kv is not None:
        return 5e-3
    # A drafter's weights are multiplied in fewer bits than float32 has.
    if "drafter" in trial.storages:
        return 5e-3
    return 1e-4


def one_line(error: Exception, length: int = 300) -> str:
    """Describe the error of a failed check, whose message may be pages of a compiler's output."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:length]
