"""The reference kernels, in torch. They are the tests' oracle, and the back end for a machine without a compiler."""

import dataclasses
import math

import torch
from torch import Tensor
from torch.nn import functional

from rayspec.kernels import reference_attention, reference_delta
from rayspec.kernels.activation import Activation
from rayspec.kernels.block_matrix import BlockMatrix
from rayspec.kernels.interface import (
    PACKED_SAMPLING_METADATA,
    AttentionMetadata,
    AttentionParameters,
    DeltaWeights,
    Kernels,
    RecurrentState,
    SamplingMetadata,
)
from rayspec.kernels.kv_cache import KVCache
from rayspec.kernels.low_rank import LowRank
from rayspec.kernels.noise import gumbel
from rayspec.kernels.quantized import nibbles
from rayspec.kernels.weight import Weight
from rayspec.kernels.weight_types import GROUP_SIZE, ActivationType, WeightType

# On each kind of device, `linear` converts at most this many of a weight's elements to float32 at a time.
_MAX_UNPACKED_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 26}


class ReferenceKernels(Kernels):
    """The torch back end. It is not batch-invariant, since torch chooses a matmul's order of summation by its shape."""

    name = "torch"
    invariant = False
    has_block_types = True

    def arrange(self, matrix: Tensor, weight_type: WeightType) -> Weight:
        outputs, inputs = matrix.shape
        return Weight(weight_type=weight_type, data=matrix.to(self.device, copy=True), outputs=outputs, inputs=inputs)

    def arrange_blocks(self, matrix: BlockMatrix, weight: Weight) -> Weight:
        blocks = matrix.map(lambda tensor: tensor.to(self.device, copy=True))
        return dataclasses.replace(weight, data=blocks.codes, blocks=blocks)

    # Matrix products

    def embed(self, weight: Weight, tokens: Tensor, first_token: int, out: Tensor) -> None:
        wanted_rows = tokens.long() - first_token
        rows = wanted_rows.clamp(0, weight.outputs - 1)
        if weight.blocks is None:
            embeddings = weight.weight_type.unpack(weight.data[rows])
        else:
            embeddings = weight.blocks[rows].dequantised()
        if weight.scales is not None:
            embeddings *= weight.scales[rows, None]

        is_in_weight = rows == wanted_rows
        out.copy_(embeddings * is_in_weight[:, None])

    def linear(self, weight: Weight, x: Tensor, out: Tensor) -> None:
        chunk_size = max(1, _MAX_UNPACKED_ELEMENTS[self.device.type] // weight.inputs)
        for first_output in range(0, weight.outputs, chunk_size):
            outputs = slice(first_output, first_output + chunk_size)
            out[:, outputs] = _multiply(weight, outputs, x)

    def add_low_rank(self, terms: LowRank, x: Tensor, adapters: Tensor, out: Tensor) -> None:
        out_parts = out.split(terms.widths, dim=1)
        for adapter in adapters.unique().tolist():
            rows = adapters == adapter
            for part, (down, up) in terms.factors.get(adapter, {}).items():
                out_parts[part][rows] += x[rows] @ down.float() @ up.float()

    # Mixture of experts

    def route(self, logits: Tensor, normalise: bool, scales: Tensor | None, chosen: Tensor, shares: Tensor) -> None:
        best = logits.softmax(1).topk(chosen.shape[1])
        routing_weights = best.values
        if normalise:
            routing_weights = routing_weights / routing_weights.sum(1, keepdim=True)

        chosen.copy_(best.indices)
        shares.copy_(routing_weights)
        if scales is not None:
            shares *= scales[best.indices]

    def expert_linear(self, weight: Weight, experts: int, x: Tensor, chosen: Tensor, out: Tensor) -> None:
        padded_outputs = weight.outputs // experts
        for expert in chosen.unique().tolist():
            # A pair is one entry of `chosen`, and has one row of `out`.
            pairs = (chosen.flatten() == expert).nonzero().flatten()
            pairs_per_row = len(out) // len(x)
            first_output = expert * padded_outputs
            outputs = slice(first_output, first_output + out.shape[1])
            out[pairs] = _multiply(weight, outputs, x[pairs // pairs_per_row])

    def mix(self, parts: Tensor, shares: Tensor, shared: Tensor | None, gates: Tensor | None, out: Tensor) -> None:
        expert_outputs = parts.view(*shares.shape, -1)  # [rows, top-k, width]
        out.copy_((expert_outputs * shares[..., None]).sum(1))
        if shared is not None and gates is not None:
            out += shared * gates.sigmoid()

    # Operations on each row

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        if update is not None:
            if update.dim() == 3:
                update = update.sum(0)
            residual += update
        if weight is not None:
            out.copy_(functional.rms_norm(residual, weight.shape, weight, epsilon))

    def norm_heads(self, qkv: Tensor, weights: Tensor, epsilon: float) -> None:
        num_heads, head_size = weights.shape
        heads = qkv.view(len(qkv), -1, head_size)[:, :num_heads]
        heads.copy_(functional.rms_norm(heads, [head_size], eps=epsilon) * weights)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
        activated = torch.sigmoid(activation.slope * gate + activation.cubic * gate**3)
        if not activation.bare:
            activated = gate * activated
        out.copy_(activated * (up + activation.shift))

    def rescale(self, factor: float, cap: float, x: Tensor) -> None:
        scaled = x * factor
        if cap:
            scaled = torch.tanh(scaled / cap) * cap
        x.copy_(scaled)

    # Attention and recurrence

    def rope_and_store(self, qkv: Tensor, rotations: Tensor, cache: KVCache, metadata: AttentionMetadata) -> None:
        reference_attention.rotate(qkv, rotations, cache, metadata)
        if not cache.borrowed:
            reference_attention.store(qkv, cache, metadata)

    def attention(
        self, qkv: Tensor, cache: KVCache, metadata: AttentionMetadata, parameters: AttentionParameters, out: Tensor
    ) -> None:
        reference_attention.attend(qkv, cache, metadata, parameters, out)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        state: RecurrentState,
        metadata: AttentionMetadata,
        out: Tensor,
    ) -> None:
        for sequence in reference_delta.sequences_of(metadata):
            rows = sequence.rows
            out[rows] = reference_delta.run_sequence(sequence, qkv[rows], gates[rows], weights, state)

    # Sampling

    def sample_into(self, logits: Tensor, metadata: Tensor, out: Tensor) -> None:
        all_fields = PACKED_SAMPLING_METADATA.iter_unpack(metadata.cpu().numpy().tobytes())
        for row, fields in zip(logits, all_fields, strict=True):
            sampling = SamplingMetadata(*fields)
            if sampling.temperature > 0:
                row.copy_(_noisy_scores(row, sampling))

        peaks, token_ids = logits.max(dim=1)
        out.copy_(torch.where(peaks.isfinite(), token_ids, -1))

    def summarise_into(self, logits: Tensor, out: Tensor) -> None:
        peaks = logits.amax(1)
        log_totals = (logits - peaks[:, None]).logsumexp(1)
        entropies = torch.special.entr(logits.softmax(1)).sum(1)
        out.copy_(torch.stack([peaks, log_totals, entropies], dim=1))


def _multiply(weight: Weight, outputs: slice, x: Tensor) -> Tensor:
    """Compute some of the output channels of x @ weight.T + bias."""
    weight_type = weight.weight_type
    if weight.order is not None:
        is_input = weight.order >= 0
        x = x[:, weight.order] * is_input
    # Activations are not rounded to 16-bit integers here, since that rounding stays within the tests' tolerance.
    if weight_type.activation_type is ActivationType.BFLOAT16:
        x = x.bfloat16().float()
    if weight.int8_activations:
        x = _round_to_int8(x)

    if weight.blocks is not None:
        product = functional.linear(x, weight.blocks[outputs].dequantised_columns())
    elif weight_type.is_grouped:
        product = functional.linear(x, _dequantise_groups(weight, outputs))
    else:
        product = functional.linear(x, weight_type.unpack(weight.data[outputs]))
        if weight.scales is not None:
            product = product * weight.scales[outputs]

    if weight.bias is not None:
        product = product + weight.bias[outputs]
    return product


def _round_to_int8(x: Tensor) -> Tensor:
    """Round each group of activations to the multiples of 1/127 of its largest magnitude."""
    groups = x.unflatten(1, (-1, GROUP_SIZE))
    peaks = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    largest_code = torch.full_like(peaks, 127)  # torch may replace a division of a number with a reciprocal.
    codes = (groups * (largest_code / peaks)).round()
    return (codes * (peaks / largest_code)).flatten(1)


def _dequantise_groups(weight: Weight, outputs: slice) -> Tensor:
    """Return some of a grouped weight's rows as float32 [outputs, stored columns]."""
    assert weight.scales is not None
    weight_type = weight.weight_type

    codes = weight.data[outputs]
    if weight_type.bits == 4:
        codes = nibbles(codes)

    values = weight_type.unpack(codes).unflatten(1, (-1, weight.group_size))  # [outputs, groups, group size]
    if weight.zeros is not None:
        values -= weight.zeros.T[outputs, :, None]
    scales = weight_type.unpack_scales(weight.scales.T[outputs, :, None])
    return (values * scales).flatten(1)


def _noisy_scores(logits: Tensor, sampling: SamplingMetadata) -> Tensor:
    """Return the scores whose argmax is one row's sample. The tokens that truncation drops get minus infinity."""
    # Divide by a tensor, since torch may replace division by a number with multiplication by its reciprocal.
    scores = (logits - logits.max()) / torch.full_like(logits, sampling.temperature)
    noisy = scores + gumbel(sampling.key, len(logits), logits.device)
    return torch.where(scores >= _truncation_threshold(scores, sampling), noisy, -math.inf)


def _truncation_threshold(scores: Tensor, sampling: SamplingMetadata) -> float:
    """Return the lowest score that top-k, top-p and min-p all keep."""
    threshold = -math.inf
    if 0 < sampling.top_k < len(scores):
        threshold = float(scores.topk(int(sampling.top_k)).values[-1])

    if sampling.top_p < 1:
        kept = scores[scores >= threshold].sort(descending=True).values
        if len(kept):
            cumulative_mass = kept.double().exp().cumsum(0)
            last_kept = (cumulative_mass < sampling.top_p * cumulative_mass[-1]).sum()
            threshold = float(kept[last_kept])

    return max(threshold, sampling.log_min_p)
