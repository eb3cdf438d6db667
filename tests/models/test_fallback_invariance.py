"""A model that runs through transformers is batch-invariant on a CPU, or it is refused."""

import pytest
import torch

from rayspec import ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.loading import load_decoder
from rayspec.protocol import ForwardBatch, Segment
from tests.models.test_decoder import plan_for
from tests.support import tiny


def test_experts_that_torch_multiplies_run_only_on_kernels_that_promise_no_invariance(tmp_path):
    plan = plan_for(tiny.save(tiny.model(family="mixtral", intermediate_size=128), tmp_path))
    with pytest.raises(ModelError, match=r"answers would depend on the batch.*target.kernels=torch"):
        load_decoder(plan, NativeKernels(1), 8)
    assert load_decoder(plan, ReferenceKernels(torch.device("cpu")), 8).spec.fallback


@pytest.mark.parametrize("family", ["cohere", "starcoder2"])
def test_an_activation_whose_width_fills_no_vector_gives_the_same_bits_in_any_chunks(tmp_path, family):
    decoder = load_decoder(plan_for(tiny.save(tiny.model(family=family), tmp_path)), NativeKernels(1), 8)
    tokens = list(range(5, 45))

    def hidden_states(start, stop):
        return decoder.forward(ForwardBatch.of([Segment(tokens[start:stop], start, [0, 1, 2])])).clone()

    whole = hidden_states(0, 40)
    one_by_one = torch.cat([hidden_states(position, position + 1) for position in range(40)])
    assert decoder.spec.fallback
    assert torch.equal(one_by_one, whole)
