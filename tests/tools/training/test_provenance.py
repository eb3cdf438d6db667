"""A training folder belongs to one fingerprint, even after its states are deleted."""

import shutil

import pytest

from rayspec import ConfigError
from rayspec.tools.training.provenance import record_fingerprint, require_fingerprint
from rayspec.tools.training.recipe import Recipe

TRAINED_FILES = pytest.mark.parametrize("name", ["checkpoint.pt", "model.safetensors"])


@pytest.fixture
def recipe(tmp_path):
    recipe = Recipe(tmp_path / "head", "target", "dspark", 8, 0.0, 0, 1, 64, 1)
    recipe.claim([], None)
    return recipe


@TRAINED_FILES
def test_the_fingerprint_outlasts_the_states(recipe, name):
    record_fingerprint(recipe, "fp_old")
    (recipe.output / name).touch()
    shutil.rmtree(recipe.states)
    require_fingerprint(recipe, "fp_old")
    with pytest.raises(ConfigError, match="other weights"):
        require_fingerprint(recipe, "fp_new")


@TRAINED_FILES
def test_a_drafter_with_neither_states_nor_a_fingerprint_is_bound_by_its_next_run(recipe, name):
    (recipe.output / name).touch()
    require_fingerprint(recipe, "fp_old")
    record_fingerprint(recipe, "fp_old")
    with pytest.raises(ConfigError, match="other weights"):
        require_fingerprint(recipe, "fp_new")


def test_a_folder_binds_its_fingerprint_only_once_it_holds_work(recipe):
    record_fingerprint(recipe, "fp_old")
    require_fingerprint(recipe, "fp_new")
    record_fingerprint(recipe, "fp_new")
    (recipe.states / "00000000.safetensors").touch()
    with pytest.raises(ConfigError, match="other weights"):
        require_fingerprint(recipe, "fp_old")
