"""The C kernels' attention, over each type of KV cache and for each instruction set that this CPU can run."""

import math
from random import Random

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard

from rayspec.kernels.interface import AttentionMetadata, AttentionParameters
from rayspec.kernels.reference import ReferenceKernels
from rayspec.kernels.reference_attention import hadamard_transform
from rayspec.protocol import tree_masks_of
from tests.support.builds import BUILDS, built

WHOLE = AttentionParameters()
REFERENCE = ReferenceKernels(torch.device("cpu"))
TABLE_BLOCKS = 20
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int16, torch.int8])
each_integer = pytest.mark.parametrize("dtype", [torch.int16, torch.int8])


@pytest.fixture(params=BUILDS)
def native(request):
    torch.manual_seed(0)
    return built(request.param)


def attend(kernels, qkv, lengths, heads, kv_heads, size, dtype, chunk, reach=WHOLE):
    """Sequences fed `chunk` tokens at a time into shuffled blocks whose unused slots hold NaN."""
    generator = torch.Generator().manual_seed(chunk)
    cache = kernels.kv_cache(1, TABLE_BLOCKS * len(lengths), kv_heads, size, dtype).layer(0)
    for tensor in cache.tensors().values():
        tensor.fill_(math.nan if tensor.is_floating_point() else 99)
    tables = torch.randperm(TABLE_BLOCKS * len(lengths), generator=generator).int()
    angles = torch.outer(torch.arange(16.0 * TABLE_BLOCKS), 0.7 ** torch.arange(size // 2))
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    sequence = torch.repeat_interleave(torch.tensor(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])
    result = torch.empty(len(qkv), heads * size)
    for step in range(math.ceil(max(lengths) / chunk)):
        rows = positions // chunk == step
        layout = AttentionMetadata(
            positions[rows].int(),
            0 * positions[rows].int(),
            TABLE_BLOCKS * sequence[rows].int(),
            positions[rows].int() % chunk,
            tables,
        )
        some = qkv[rows]
        out = result[rows]
        kernels.rope_and_store(some, rotations, cache, layout)
        kernels.attention(some, cache, layout, reach, out)
        result[rows] = out
    return result


@each_type
@pytest.mark.parametrize("window", [1, 19, 100])
def test_a_sliding_window_ignores_chunking_too(native, dtype, window):
    qkv = torch.randn(220, 15 * 64)
    parameters = AttentionParameters(window)
    whole, *others = (attend(native, qkv, [187, 33], 9, 3, 64, dtype, chunk, parameters) for chunk in (199, 1, 7))
    assert all(torch.equal(whole, other) for other in others)


@each_type
@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 4, 24), (10, 1, 6), (2, 2, 128)])
def test_attention_matches_its_reference_and_ignores_chunking(native, shape, dtype):
    lengths = [150, 1, 16, 33]
    qkv = torch.randn(sum(lengths), (shape[0] + 2 * shape[1]) * shape[2])
    whole = attend(native, qkv, lengths, *shape, dtype, chunk=256)

    expected = attend(REFERENCE, qkv, lengths, *shape, dtype, chunk=256)
    torch.testing.assert_close(whole, expected, atol=2e-5 if dtype.is_floating_point else 1e-3, rtol=1e-4)
    for chunk in 1, 5, 19:
        assert torch.equal(attend(native, qkv, lengths, *shape, dtype, chunk), whole)


@each_type
@pytest.mark.parametrize("build", [name for name in BUILDS if name != "portable"])
def test_bits_depend_on_neither_threads_nor_vector_width(build, dtype):
    qkv = torch.randn(190, 15 * 64)
    expected = attend(built("native"), qkv, [160, 30], 9, 3, 64, dtype, 64)
    for threads in 1, 3, 7:
        assert torch.equal(attend(built(build, threads), qkv, [160, 30], 9, 3, 64, dtype, 64), expected)


@each_type
@pytest.mark.parametrize("root", [0, 40, 62, 63, 64, 120])
def test_each_node_of_a_tree_has_the_bits_of_a_chain(native, dtype, root):
    """The trees begin and end on either side of the positions at which a kernel starts a new chunk."""
    random = Random(root)
    parents = [0] + [random.randrange(max(0, node - 9), node) for node in range(1, 32)]
    masks = np.concatenate([np.zeros(root, int), tree_masks_of(np.array(parents))])
    qkv = torch.randn(len(masks), 4 * 32)

    def results_from_root(rows, tree_masks):
        slots = torch.arange(len(rows)).int()
        positions = slots - torch.from_numpy(np.bitwise_count(tree_masks))
        metadata = AttentionMetadata(
            positions, torch.from_numpy(tree_masks).int(), 0 * slots, slots, torch.arange(10).int()
        )
        cache = native.kv_cache(1, 10, 1, 32, dtype).layer(0)
        own_qkv = qkv[rows]
        out = torch.empty(len(rows), 2 * 32)
        native.rope_and_store(own_qkv, torch.ones(160, 0), cache, metadata)
        native.attention(own_qkv, cache, metadata, WHOLE, out)
        return out[root:]

    in_tree = results_from_root(list(range(len(masks))), masks)
    paths = [list(range(root + 1))]
    for node, parent in enumerate(parents[1:], start=1):
        paths.append([*paths[parent], root + node])
        assert torch.equal(results_from_root(paths[node], np.zeros(len(paths[node]), int))[-1], in_tree[node])


@pytest.mark.parametrize(("dtype", "most_error"), [(torch.int16, 0.003), (torch.int8, 0.04)])
def test_a_quantised_cache_is_close_to_float32_despite_a_large_dimension(native, dtype, most_error):
    """Without the Hadamard transform, the large dimension would take most of each key's codes."""
    qkv = torch.randn(200, 3, 64)
    qkv[:, 0, 31::32] = 0
    qkv[:, 1, 31] = 30
    exact = attend(REFERENCE, qkv.flatten(1), [200], 1, 1, 64, torch.float32, 200)
    found = attend(native, qkv.flatten(1), [200], 1, 1, 64, dtype, 200)
    assert 0 < (found - exact).norm() < most_error * exact.norm()


@pytest.mark.parametrize(("head_size", "order"), [(64, 64), (256, 64), (80, 16), (6, 2)])
def test_the_hadamard_transform_is_sylvesters(head_size, order):
    block = torch.from_numpy(hadamard(order) / order**0.5).float()
    expected = torch.block_diag(*[block] * (head_size // order))
    torch.testing.assert_close(hadamard_transform(torch.eye(head_size)), expected)


@each_integer
@pytest.mark.parametrize("head_size", [64, 512])
def test_the_largest_codes_do_not_overflow_the_sums(native, dtype, head_size):
    """One large dimension in each run is transformed into equal codes, so every product is the largest there is."""
    heads = torch.zeros(130, 3, head_size)
    heads[..., ::64] = 3
    qkv = heads.flatten(1).clone()
    cache = native.kv_cache(1, 9, 1, head_size, dtype).layer(0)
    positions = torch.arange(130).int()
    metadata = AttentionMetadata(positions, 0 * positions, 0 * positions, positions, torch.arange(9).int())
    # The odd positions have the lowest scores. A sum that wrapped around would favour them.
    qkv[1::2, head_size:] *= -1
    qkv[:, :head_size] *= 20

    out = torch.empty(130, head_size)
    native.rope_and_store(qkv, torch.ones(130, 0), cache, metadata)
    native.attention(qkv, cache, metadata, WHOLE, out)
    torch.testing.assert_close(out, heads[:, 2], atol=1e-3, rtol=1e-3)

    qkv[:, :head_size] = 0  # Now all the weights are the largest too.
    cache.values.abs_()
    native.attention(qkv, cache, metadata, WHOLE, out)
    torch.testing.assert_close(out, heads[:, 2], atol=1e-3, rtol=1e-3)


@each_integer
@pytest.mark.parametrize("head", [0, 1, 2], ids=["query", "key", "value"])
def test_a_nan_is_not_lost_and_spoils_no_earlier_row(native, dtype, head):
    qkv = torch.randn(70, 3, 64)
    qkv[40, head, 5] = math.nan
    results = attend(native, qkv.flatten(1), [70], 1, 1, 64, dtype, 70)
    assert results[:40].isfinite().all()
    assert results[40].isnan().all()


def test_half_precision_cache_rounds_and_saturates_like_torch(native):
    values = torch.cat(
        [torch.randn(58) * 10.0 ** torch.linspace(-9, 5, 58), torch.tensor([1e9, -1e9, 0, 2049, 2051, 6e-5])]
    )
    zero = torch.zeros(1, dtype=torch.int32)
    rotations = torch.ones(1, 64)
    caches = [kernels.kv_cache(1, 1, 1, 64, torch.float16).layer(0) for kernels in (native, REFERENCE)]
    for kernels, cache in zip((native, REFERENCE), caches, strict=True):
        kernels.rope_and_store(values.repeat(3)[None], rotations, cache, AttentionMetadata(*[zero] * 5))
    assert torch.equal(caches[0].values, caches[1].values)
