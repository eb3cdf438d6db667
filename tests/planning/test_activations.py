"""What `target.activations` resolves to."""

import dataclasses

import pytest

from rayspec import ConfigError
from rayspec.config.settings import build_config
from rayspec.models.loading.description import describe
from rayspec.models.specs.model_spec import Quantization
from rayspec.models.specs.plan import Drafter, Models
from rayspec.planning.nodes import Node
from rayspec.planning.topology import plan_topology
from tests.support.fake_models import PLAIN

INTEGER = {"quantization": Quantization("awq", 128)}
FP8 = {"quantization": Quantization("fp8", -1, bits=8, is_integer=False)}
FLOAT16 = {"dtype": "float16"}


def topology_of(models, weights, settings, has_bfloat16=True, gpus=0, draft_weights=None):
    spec = describe(models.target).spec
    drafter = None
    if draft_weights is not None:
        drafter = Drafter(dataclasses.replace(spec, **draft_weights), PLAIN)
    pair = Models(dataclasses.replace(spec, **weights), drafter, 331)
    return plan_topology(build_config(settings), pair, [Node(4, gpus)], False, lambda: has_bfloat16)


@pytest.mark.parametrize(
    ("weights", "settings", "nodes", "expected"),
    [
        ({}, {}, {}, "bfloat16"),
        ({}, {}, {"has_bfloat16": False}, "float32"),
        ({}, {"target.activations": "bfloat16"}, {"has_bfloat16": False}, "bfloat16"),
        (FLOAT16, {}, {}, "float32"),
        (FLOAT16, {"target.quantize": "int4"}, {}, "int8"),
        (INTEGER, {}, {"has_bfloat16": False}, "int8"),
        (INTEGER, {"target.activations": "float32"}, {}, "float32"),
        (FP8, {}, {}, "float32"),
        ({}, {}, {"gpus": 1}, "float32"),
        (INTEGER, {}, {"gpus": 1}, "float32"),
    ],
)
def test_auto_takes_the_fastest_type_and_a_named_one_stays(models, weights, settings, nodes, expected):
    assert topology_of(models, weights, settings, **nodes).target.activations == expected


def test_a_quantised_drafter_has_int8_activations_unless_it_decides_tokens(models):
    assert topology_of(models, {}, {}, draft_weights=INTEGER).draft.activations == "int8"
    guided = {"reward.function": "math:sin", "target.activations": "float32"}
    assert topology_of(models, {}, guided, draft_weights=INTEGER).draft.activations == "float32"


@pytest.mark.parametrize(
    ("weights", "activations", "gpus", "message"),
    [
        ({}, "int8", 0, r"needs integer weights.*target\.quantize=int8"),
        (FP8, "int8", 0, "needs integer weights.*FP8"),
        (INTEGER, "bfloat16", 0, "needs bfloat16 weights.*integer"),
        (INTEGER, "int8", 1, "for CPUs"),
    ],
)
def test_a_type_that_the_weights_cannot_multiply_is_refused(models, weights, activations, gpus, message):
    with pytest.raises(ConfigError, match=message):
        topology_of(models, weights, {"target.activations": activations}, gpus=gpus)
