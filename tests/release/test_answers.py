"""Tokens, text and logprobs are those that the release gave, bit for bit."""

import json

import pytest

from rayspec import Engine
from tests.release.answers import answers_of
from tests.release.checkpoints import MODELS, RECORDED, checkpoint
from tests.support.rig import Rig

ENGINES = [
    pytest.param(name, ranks, marks=() if (name, ranks) == ("smollm2", 2) else pytest.mark.slow)
    for name in MODELS
    for ranks in (1, 2)
]


def recorded(name, ranks):
    return dict(map(json.loads, (RECORDED / "answers" / f"{name}-tp{ranks}.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", MODELS)
def test_in_one_process_with_a_drafter(tmp_path, name):
    model = checkpoint(name, tmp_path)
    assert answers_of(Rig(model, model, prompt_chunk=100).generate) == recorded(name, 1)


@pytest.mark.parametrize(("name", "ranks"), ENGINES)
def test_through_the_engine(cluster, tmp_path, name, ranks):
    with Engine({"model": checkpoint(name, tmp_path), "tensor_parallel": ranks}, progress=False) as engine:
        assert answers_of(engine.generate) == recorded(name, ranks)
