"""An actor's placement groups end with it."""

import asyncio

import pytest
import ray
from ray.util.placement_group import placement_group_table

from rayspec import ResourceError
from rayspec.cluster import placement_groups

pytestmark = pytest.mark.usefixtures("cluster")


@ray.remote(num_cpus=0)
class Maker:
    def reserve_once_dead(self):
        placement_groups.actor_is_dead = lambda _: True
        asyncio.run(placement_groups.reserve([{"CPU": 1}], "PACK", 30))


def test_an_actor_that_outlives_its_death_reserves_nothing():
    groups_before = set(placement_group_table())
    maker = Maker.remote()
    with pytest.raises(ResourceError, match="has been ended"):
        ray.get(maker.reserve_once_dead.remote(), timeout=60)
    assert set(placement_group_table()) == groups_before
