"""Truncation, noise and argmax, and softmax statistics, with a program for each slice of a row.

Sampling reads a row three times. `find_peaks` keeps the best logit of every 32, and from those `bound_floor` derives a
bound under which no token survives. `collect` lists the logits above it, usually a few dozen, and `select_floor` finds
the exact floor among them. `perturb` adds the noise and keeps the best.

All that programs combine is a maximum or a sum of integers, so their order cannot show. Nor can it show that a row is
divided among ranks, which exchange only a `shortlist` and their best tokens.
"""

import triton
import triton.language as tl

from rayspec.kernels.gpu.noise import gumbel

BUCKET = tl.constexpr(32)

# These are the columns of `limits`: a row's highest logit, and the lowest logit that the row keeps.
PEAK = tl.constexpr(0)
FLOOR = tl.constexpr(1)
LIMITS = tl.constexpr(2)

# These are the columns of `totals`: the length of a row's list, the row's mass, and its best score and token.
LISTED = tl.constexpr(0)
MASS = tl.constexpr(1)
BEST = tl.constexpr(2)
TOTALS = tl.constexpr(3)

# These are the columns of `metadata`, which are the fields of `SamplingMetadata`.
_TEMPERATURE = tl.constexpr(0)
_TOP_K = tl.constexpr(1)
_TOP_P = tl.constexpr(2)
_LOG_MIN_P = tl.constexpr(3)
_NOISE_KEY = tl.constexpr(4)
_FIELDS = tl.constexpr(5)

# The logits may be any rows of a matrix, so no variant may count on their alignment.
kernel = triton.jit(do_not_specialize=["logits", "metadata", "out", "width", "count", "first_token", "ranks"])


@triton.jit
def _field(metadata, index):
    return tl.load(metadata + tl.program_id(0) * _FIELDS + index).to(tl.float64, bitcast=True)


@triton.jit
def _sampling_params(metadata):
    """Return the temperature, top-k and top-p of this program's row."""
    temperature = _field(metadata, _TEMPERATURE).to(tl.float32)
    top_k = tl.minimum(_field(metadata, _TOP_K), 1e9).to(tl.int64)
    top_p = _field(metadata, _TOP_P)
    return temperature, top_k, top_p


@triton.jit
def _slice(logits, width, BLOCK: tl.constexpr):
    """Return the columns, the addresses and the values of this program's slice."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = logits + tl.program_id(0).to(tl.int64) * width + columns
    return columns, places, tl.load(places, columns < width, other=-float("inf"))


@triton.jit
def _key_of(value):
    """Map a float to an integer from 0 to 2 ** 32, in order."""
    bits = (value + 0.0).to(tl.int32, bitcast=True)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) + 0x80000000


@triton.jit
def _value_of(key):
    """Undo `_key_of`."""
    bits = (key - 0x80000000).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _mass(values, peak, temperature):
    """Return each logit's probability over the likeliest's, in units of 2 ** -40."""
    return (tl.exp(tl.div_rn(values - peak, temperature)) * 1099511627776.0).to(tl.int64)


@triton.jit
def _amounts_from(floors, values, copies, count, peak, temperature, BLOCK: tl.constexpr):
    """For each floor, sum the mass of the values at or above it. With no `peak`, count them instead."""
    sums = tl.zeros((floors.shape[0], BLOCK), tl.int64)
    for first in tl.range(0, count, BLOCK, num_stages=3):
        index = first + tl.arange(0, BLOCK)
        chunk = tl.load(values + index, index < count, other=-float("inf"))
        amounts = (index < count).to(tl.int64)
        if copies is not None:
            amounts = tl.load(copies + index, index < count, other=0.0).to(tl.int64)
        if peak is not None:
            amounts *= _mass(chunk, peak, temperature)
        sums += tl.where(chunk[None, :] >= floors[:, None], amounts[None, :], 0)
    return tl.sum(sums, 1)


@triton.jit
def _radix_select(wanted, values, copies, count, peak, temperature, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """Return the highest floor of BITS bits that keeps the `wanted` amount, or -inf. Each turn finds four bits."""
    key = tl.zeros((), tl.int64)
    for found in range(4, BITS + 1, 4):
        keys = key + (tl.arange(0, 16).to(tl.int64) << (32 - found))
        amounts = _amounts_from(_value_of(keys), values, copies, count, peak, temperature, BLOCK)
        key = tl.max(tl.where(amounts >= wanted, keys, key), 0)
    return _value_of(tl.maximum(key, 0x007FFFFF))


@triton.jit
def _highest(values, count, BLOCK: tl.constexpr):
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(values + index, index < count, other=-float("inf")))
    return tl.max(peaks, 0)


@kernel
def find_peaks(logits, metadata, peaks, width, BLOCK: tl.constexpr):
    """Write the highest logit of each bucket, unless the row is greedy."""
    if _field(metadata, _TEMPERATURE) > 0:
        _, _, values = _slice(logits, width, BLOCK)
        first = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (BLOCK // BUCKET)
        tl.store(peaks + first + tl.arange(0, BLOCK // BUCKET), tl.max(tl.reshape(values, BUCKET, BLOCK // BUCKET), 0))


@kernel
def bound_floor(peaks, metadata, limits, totals, count, BLOCK: tl.constexpr):
    """Write the row's peak, and a floor that is no higher than the true one. Clear its totals."""
    row = tl.program_id(0)
    temperature, top_k, top_p = _sampling_params(metadata)
    tl.store(totals + row * TOTALS + tl.arange(0, 4), 0, tl.arange(0, 4) < TOTALS)
    if temperature > 0:
        peak = _highest(peaks + row * count, count, BLOCK)
        floor = -float("inf")
        if top_k > 0:
            # At least k logits are as high as the k-th peak.
            floor = _radix_select(top_k, peaks + row * count, None, count, None, None, 16, BLOCK)
        elif top_p < 1:
            # Together, the logits under this floor weigh less than what top-p drops.
            floor = peak + temperature * tl.log((1 - top_p).to(tl.float32) / (2 * BUCKET * count))
        tl.store(limits + row * LIMITS + PEAK, peak)
        tl.store(limits + row * LIMITS + FLOOR, floor)


@kernel
def collect(logits, metadata, limits, totals, listed, width, BLOCK: tl.constexpr):
    """List the logits from the floor up, in any order. For top-p alone, also sum the mass of the whole row."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = _sampling_params(metadata)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1)):
        _, _, values = _slice(logits, width, BLOCK)
        kept = ((values >= tl.load(limits + row * LIMITS + FLOOR)) & (values > -float("inf"))).to(tl.int32)
        first = tl.atomic_add(totals + row * TOTALS + LISTED, tl.sum(kept, 0).to(tl.int64), sem="relaxed")
        tl.store(listed + row * width + first + tl.cumsum(kept, 0) - 1, values, kept > 0)
        if top_k <= 0:
            mass = tl.sum(_mass(values, tl.load(limits + row * LIMITS + PEAK), temperature), 0)
            tl.atomic_add(totals + row * TOTALS + MASS, mass, sem="relaxed")


@kernel
def shortlist(listed, metadata, limits, totals, out, width, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Reduce a rank's list to its top k: `out` [2, rows, SIZE] has logits, and the copies of each.

    The k-th comes last, and stands for all that tie with it. A row without top-k has only its peak.
    """
    row = tl.program_id(0).to(tl.int64)
    last = SIZE - 1
    temperature, top_k, _ = _sampling_params(metadata)
    values = out + row * SIZE
    copies = out + (tl.num_programs(0) + row) * SIZE
    if temperature > 0:
        floor = tl.load(limits + row * LIMITS + PEAK)
        above = 0
        ties = 0
        if top_k > 0:
            count = tl.load(totals + row * TOTALS + LISTED).to(tl.int32)
            floor = _radix_select(top_k, listed + row * width, None, count, None, None, 32, BLOCK)
            for first in range(0, count, BLOCK):
                index = first + tl.arange(0, BLOCK)
                chunk = tl.load(listed + row * width + index, index < count, other=-float("inf"))
                higher = (chunk > floor).to(tl.int32)
                tl.store(values + above + tl.cumsum(higher, 0) - 1, chunk, higher > 0)
                above += tl.sum(higher, 0)
                ties += tl.sum(((chunk == floor) & (index < count)).to(tl.int32), 0)

        place = tl.arange(0, SIZE)
        tl.store(values + place, tl.where(place == last, floor, -float("inf")), place >= above)
        tl.store(copies + place, tl.where(place == last, ties, (place < above).to(tl.int32)).to(tl.float32))


@kernel
def select_floor(listed, copies, metadata, limits, totals, width, BLOCK: tl.constexpr):
    """Write the lowest logit that top-k and top-p keep. With `copies`, the list is the ranks' shortlists."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = _sampling_params(metadata)
    if temperature > 0:
        listed += row * width
        if copies is None:
            count = tl.load(totals + row * TOTALS + LISTED).to(tl.int32)
            peak = tl.load(limits + row * LIMITS + PEAK)
        else:
            copies = copies + row * width
            count = width
            peak = _highest(listed, width, BLOCK)
            tl.store(limits + row * LIMITS + PEAK, peak)

        floor = -float("inf")
        mass = tl.load(totals + row * TOTALS + MASS)
        if top_k > 0:
            floor = _radix_select(top_k, listed, copies, count, None, None, 32, BLOCK)
        if top_p < 1:
            if top_k > 0:
                floors = tl.zeros((1,), tl.float32) + floor
                mass = tl.sum(_amounts_from(floors, listed, copies, count, peak, temperature, BLOCK), 0)
            wanted = tl.minimum(mass, tl.maximum(1, tl.ceil(top_p * mass.to(tl.float64)).to(tl.int64)))
            floor = _radix_select(wanted, listed, copies, count, peak, temperature, 32, BLOCK)
        tl.store(limits + row * LIMITS + FLOOR, floor)


@kernel
def perturb(logits, metadata, limits, totals, width, first_token, BLOCK: tl.constexpr):
    """Replace the logits with noisy scores. The row's best is one integer, ordered by score and then by lower id."""
    row = tl.program_id(0)
    temperature = _field(metadata, _TEMPERATURE).to(tl.float32)
    columns, places, scores = _slice(logits, width, BLOCK)
    is_nan = scores != scores
    if temperature > 0:
        kept = scores >= tl.load(limits + row * LIMITS + FLOOR)
        scaled = tl.div_rn(scores - tl.load(limits + row * LIMITS + PEAK), temperature)
        kept &= scaled >= _field(metadata, _LOG_MIN_P).to(tl.float32)
        is_nan = scaled != scaled
        scores = tl.full((BLOCK,), -float("inf"), tl.float32)
        if tl.max(kept.to(tl.int32), 0) > 0:
            scores = tl.where(
                kept, scaled + gumbel(tl.load(metadata + row * _FIELDS + _NOISE_KEY), first_token + columns), scores
            )
        tl.store(places, scores, columns < width)

    # A NaN wins with an infinite score, which `choose` then reports as a fault.
    scores = tl.where(is_nan, float("inf"), scores)
    best = tl.max(scores, 0)
    token = first_token + tl.min(tl.where(scores == best, columns, width), 0)
    tl.atomic_max(totals + row * TOTALS + BEST, (_key_of(best) << 31) + (0x7FFFFFFF - token), sem="relaxed")


@kernel
def choose(totals, out, ranks):
    """Write the best token of the ranks' totals [ranks, rows, TOTALS], or -1 if its score is not finite."""
    row = tl.program_id(0)
    best = tl.zeros((), tl.int64)
    for rank in range(ranks):
        best = tl.maximum(best, tl.load(totals + (rank * tl.num_programs(0) + row) * TOTALS + BEST))
    is_finite = tl.abs(_value_of(best >> 31)) < float("inf")
    token = 0x7FFFFFFF - (best & 0x7FFFFFFF)
    tl.store(out + row, tl.where(is_finite, token, -1))


@kernel
def summarise_slices(logits, slices, width, BLOCK: tl.constexpr):
    """Write each slice's peak, and the mass and the first moment of its softmax."""
    _, _, values = _slice(logits, width, BLOCK)
    peak = tl.max(values, 0)
    place = slices + 3 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    gaps = tl.where(values == -float("inf"), -200.0, tl.maximum(values - peak, -200.0, tl.PropagateNan.ALL))
    tl.store(place, peak)
    tl.store(place + 1, tl.sum(tl.exp(gaps), 0))
    tl.store(place + 2, tl.sum(tl.exp(gaps) * gaps, 0))


@kernel
def summarise(slices, out, count, BLOCK: tl.constexpr):
    """Join a row's slices into its peak, the logarithm of its softmax's total, and its entropy."""
    row = tl.program_id(0)
    index = tl.arange(0, BLOCK)
    place = slices + 3 * (row * count + index)
    inside = index < count
    peaks = tl.load(place, inside, other=-float("inf"))
    masses = tl.load(place + 1, inside, other=0.0)
    moments = tl.load(place + 2, inside, other=0.0)
    peak = tl.max(peaks, 0)
    gaps = tl.maximum(peaks - peak, -200.0, tl.PropagateNan.ALL)
    total = tl.sum(tl.exp(gaps) * masses, 0)
    tl.store(out + 3 * row, peak)
    tl.store(out + 3 * row + 1, tl.log(total))
    tl.store(out + 3 * row + 2, tl.log(total) - tl.sum(tl.exp(gaps) * (moments + gaps * masses), 0) / total)
