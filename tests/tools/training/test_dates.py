"""A training run's prompts show one date, however many days it takes."""

import datetime
import os

import pytest

from rayspec.frontend.templates import template_dates
from rayspec.tools.training.recipe import Recipe

FIRST_DAY = datetime.date(2001, 2, 3)


@pytest.fixture
def recipe(tmp_path):
    recipe = Recipe(tmp_path / "head", "target", "probe", 8, 0.0, 0, 1, 64, 1)
    recipe.claim([], None)
    return recipe


def test_a_resumed_run_has_the_date_of_the_first(recipe, monkeypatch):
    for today in FIRST_DAY, datetime.date(2001, 2, 4):
        monkeypatch.setattr(template_dates, "today", lambda today=today: today)
        assert recipe.first_date() == FIRST_DAY


def test_a_folder_without_a_date_has_that_of_its_oldest_shard(recipe):
    for day in 4, 3:
        shard = recipe.states / f"{day:08}.safetensors"
        shard.touch()
        written = datetime.datetime(2001, 2, day, 12).timestamp()
        os.utime(shard, (written, written))
    assert recipe.first_date() == FIRST_DAY
