"""The published shapes of the models that people serve, on the meta device, and the 4-bit layouts by their bits."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rayspec.gpucheck.models import RandomTensors
from rayspec.kernels.reference import ReferenceKernels
from rayspec.models.families import family_class
from rayspec.models.loading.description import describe
from rayspec.models.specs.model_spec import Quantization
from rayspec.models.specs.plan import ModelPlan
from rayspec.models.weights.formats.awq_gptq import read_awq_or_gptq
from rayspec.models.weights.formats.stored import StoredMatrix
from rayspec.models.weights.loader import WeightLoader

MODELS = Path(__file__).parents[2] / "examples/models"
META = torch.device("meta")


class Asked(RandomTensors):
    def __init__(self, packed):
        super().__init__(META, packed)
        self.shapes = {}

    def read(self, tensor, shape, *parts):
        self.shapes[tensor] = shape
        return super().read(tensor, shape, *parts)


@pytest.mark.parametrize(
    ("name", "shapes", "gigabytes"),
    [
        ("qwen3-32b", [(2560, 5120), (5120, 2048), (12800, 5120), (5120, 6400)], 16.4),
        ("llama-3.3-70b-awq", [(2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)], 10.0),
    ],
)
@pytest.mark.slow
def test_each_of_four_ranks_gets_its_quarter(name, shapes, gigabytes):
    spec = describe(str(MODELS / name)).spec
    config = AutoConfig.from_pretrained(MODELS / name)
    with META:
        expected = {
            key: tuple(each.shape) for key, each in AutoModelForCausalLM.from_config(config).state_dict().items()
        }
    plan = ModelPlan(spec, "cuda", 1, spec.vocab_size, spec.max_positions, 4)
    assert [each.heads(spec.attention)[1] for each in plan.shards] == [range(n, n + 2) for n in (0, 2, 4, 6)]
    for shard in plan.shards[::3]:
        loader = WeightLoader(tensors := Asked(bool(spec.quantization)), spec, shard, ReferenceKernels(META))
        weights = family_class(spec.family)(loader).load()
        matrices = [
            each
            for layer in weights.layers
            for each in (*layer.mixer.qkv, layer.mixer.out, *layer.mlp.gate_up, layer.mlp.down)
        ]
        assert [(each.outputs, each.inputs) for each in matrices] == shapes * config.num_hidden_layers
        assert {(each.group_size, each.order) for each in matrices} == {(128 if spec.quantization else 0, None)}
        held = sum(
            t.nbytes
            for each in (*matrices, weights.embed_tokens, weights.lm_head)
            for t in (each.data, each.scales, each.zeros)
            if t is not None
        )
        assert held / 1e9 == pytest.approx(gigabytes, abs=0.1) and held <= plan.weight_bytes() * 1.001 < 1.1 * held
    for key, shape in expected.items():
        packed = spec.quantization and key.endswith("_proj.weight")
        assert tensors.shapes[key.replace(".weight", ".qweight") if packed else key] == (
            (shape[1], shape[0] // 8) if packed else shape
        )


@pytest.mark.parametrize(
    ("layout", "word", "zeros", "zero"),
    [("awq", 0x75316420, 0x88888888, 8), ("gptq", 0x76543210, 0x77777777, 8), ("gptq_v2", 0x76543210, 0x77777777, 7)],
)
def test_known_words(layout, word, zeros, zero):
    """Each word holds 0 to 7: along the outputs for AWQ, and along the inputs for GPTQ."""

    class Words(dict):
        def read(self, tensor, shape, *parts):
            return torch.full(shape, self[tensor]).to(torch.float32 if tensor == "w.scales" else torch.int32)

    stored = Words({"w.qweight": word, "w.qzeros": zeros, "w.scales": 1})
    matrix = read_awq_or_gptq(
        StoredMatrix(stored, "w", Quantization(layout, 8), 8, 8, range(8), range(8), torch.float32, "cpu")
    )
    assert (matrix.values.T if layout == "awq" else matrix.values).tolist() == [list(range(8))] * 8
    assert matrix.zeros.flatten().tolist() == [zero] * 8
