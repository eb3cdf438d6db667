from types import SimpleNamespace

import pytest
import torch

from rayspec.tools.training.block_network import DSparkNetwork
from rayspec.tools.training.copying import PAST, CopyCircuit
from rayspec.tools.training.examples import Example
from rayspec.tools.training.frozen import Frozen
from rayspec.tools.training.loop import autocast

HIDDEN = 256
VOCABULARY = 600
RUN = 40


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_an_untrained_drafter_goes_on_with_a_repeated_run(has_bfloat16, monkeypatch):
    """The stand-in target's features are the embeddings of the tokens around each position."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    torch.manual_seed(0)
    embedding = torch.randn(VOCABULARY, HIDDEN)

    def example(tokens):
        aux_layers = torch.cat([embedding[tokens.roll(back)] for back in range(-1, PAST + 1)], 1)[:-1]
        return Example(0, "", tokens.tolist(), 1, False, SimpleNamespace(get_tensor=lambda _: aux_layers))

    frozen = Frozen(embedding, embedding, torch.arange(VOCABULARY), torch.ones((PAST + 2) * HIDDEN), 1.0, VOCABULARY)
    target = SimpleNamespace(hidden_size=HIDDEN, norm_epsilon=1e-6, vocab_size=VOCABULARY)
    network = DSparkNetwork(target, frozen, [example(torch.randperm(VOCABULARY)) for _ in range(8)])
    tokens = torch.randperm(VOCABULARY)[:RUN].repeat(2)
    anchors = torch.arange(RUN + 4, 2 * RUN - 4)
    with autocast(torch.device("cpu")):
        drafted = network(example(tokens), anchors)[0].argmax(-1)
    assert (drafted[:, :3] == tokens[anchors[:, None] + torch.arange(1, 4)]).float().mean(0).min() > 0.8


@pytest.mark.parametrize("hidden", [32, 72, 500, 576, 896, 2880, 4096])
def test_the_heads_can_carry_every_part_at_any_width(hidden):
    circuit = CopyCircuit(hidden)
    assert 0 < circuit.blank().count_nonzero() <= (circuit.heads - PAST) * circuit.head_size
