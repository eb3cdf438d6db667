"""A model that runs through transformers is batch-invariant on a CPU, or it is refused."""

import pytest
import torch

from rayspec import ModelError
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.fallback import layers as fallback_layers
from rayspec.models.loading.build import arithmetic_of, load_decoder
from rayspec.protocol import ForwardBatch, Segment
from tests.models.test_decoder import expected, logits, plan_for
from tests.support import tiny

EXPERTS = {"num_experts_per_tok": 3, "intermediate_size": 40, "moe_intermediate_size": 40}
MOE_FAMILIES = {
    "mixtral": {"num_local_experts": 5},
    "olmoe": {"num_experts": 5, "head_dim": 8},
    "qwen2_moe": {"num_experts": 5, "shared_expert_intermediate_size": 24},
    "granitemoe": {"num_local_experts": 5},
    "glm4_moe": {"n_routed_experts": 5, "first_k_dense_replace": 1},
}


def require_same_bits_in_any_chunks(model):
    decoder = load_decoder(plan_for(model), NativeKernels(1), 8)
    tokens = list(range(5, 45))

    def hidden_states(start, stop):
        return decoder.forward(ForwardBatch.of([Segment(tokens[start:stop], start, [0, 1, 2])])).clone()

    whole = hidden_states(0, 40)
    one_by_one = torch.cat([hidden_states(position, position + 1) for position in range(40)])
    assert decoder.spec.fallback
    assert torch.equal(one_by_one, whole)


@pytest.mark.parametrize("family", ["cohere", "starcoder2"])
def test_an_activation_whose_width_fills_no_vector_gives_the_same_bits_in_any_chunks(tmp_path, family):
    require_same_bits_in_any_chunks(tiny.save(tiny.model(family=family), tmp_path))


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_experts_match_transformers_and_give_the_same_bits_in_any_chunks(tmp_path, family):
    model = tiny.save(tiny.model(family=family, **EXPERTS, **MOE_FAMILIES[family]), tmp_path, torch.float32)
    torch.testing.assert_close(logits(model), expected(model), atol=1e-3, rtol=0)
    require_same_bits_in_any_chunks(model)


def test_a_model_that_varies_with_the_batch_runs_only_on_kernels_that_promise_no_invariance(tmp_path, monkeypatch):
    plan = plan_for(tiny.save(tiny.model(family="cohere"), tmp_path))
    monkeypatch.setattr(fallback_layers, "_on_whole_vectors", lambda function, x: function(x) + 1e-5 * x.shape[-2])
    with pytest.raises(ModelError, match=r"answers would depend on the batch.*target.kernels=torch"):
        load_decoder(plan, NativeKernels(1), 8)
    assert load_decoder(plan, ReferenceKernels(torch.device("cpu")), 8).spec.fallback


@pytest.mark.parametrize(
    ("shape", "revised"),
    [
        ({"family": "cohere", "intermediate_size": 64}, []),
        ({"family": "cohere", "intermediate_size": 40}, ["padded activations"]),
        ({"family": "mixtral", "intermediate_size": 64}, ["invariant experts"]),
    ],
)
def test_only_the_models_whose_bits_have_changed_get_a_new_fingerprint(tmp_path, shape, revised):
    widths = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    parts = arithmetic_of(plan_for(tiny.save(tiny.model(**widths, **shape), tmp_path)), "native").split(", ")
    assert [each for each in parts if each in ("padded activations", "invariant experts")] == revised
