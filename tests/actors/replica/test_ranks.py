"""A target of several ranks, on real actors."""

from pathlib import Path

import pytest

from rayspec import Engine
from rayspec.actors.router.actor import Router
from rayspec.config.settings import build_config
from tests.support.rig import answer
from tests.workers.test_exactness import PARAMS, PROMPTS


@pytest.mark.slow
def test_every_rank_moves_its_part_of_an_accepted_path(models):
    target = {"model": models.target, "tensor_parallel": 2, "dtype": "bfloat16", "activations": "bfloat16"}
    with Engine(target, models.good, speculation={"policy": "constant", "length": 12, "tree": True}) as engine:
        trees = engine.generate(PROMPTS, PARAMS)
        engine._connection.ask(Router.retune, build_config({"speculation.length": 0}))
        plain = engine.generate(PROMPTS, [each.model_copy(update={"cache_salt": "cold"}) for each in PARAMS])
        assert not any(Path("/dev/shm").glob("rayspec-*")), "a crash would leave the shared memory behind"
    assert [*map(answer, trees)] == [*map(answer, plain)]
    assert sum(each.stats.accepted_tokens for each in trees) > 100
    assert not any(each.stats.drafted_tokens for each in plain)
