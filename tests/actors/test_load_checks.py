"""A change that the workers could not load is refused while the engine goes on serving."""

import pytest

from rayspec import ResourceError
from rayspec.actors.memory import Memory, adapter_room, require_adapter_room
from tests.models.test_decoder import plan_for

GB = 10**9


def test_adapters_get_the_memory_that_a_full_cache_would_leave(models):
    plan = plan_for(models.target, 2)
    blocks = 4 * GB // (plan.cache_bytes(1, 0) + plan.cache_bytes(1, 1))
    ranks = [Memory("the node", 10 * GB)] * 2
    room = adapter_room([(memory, plan, rank) for rank, memory in enumerate(ranks)], blocks, sharing=1)

    require_adapter_room(ranks, room, added=int(2.7 * GB), held=0, sharing=1)
    for added, held in (3 * GB, 0), (GB, 2 * GB):
        with pytest.raises(ResourceError, match=r"the node has .* MB left.*kv_cache_tokens"):
            require_adapter_room(ranks, room, added, held, sharing=1)
    with pytest.raises(ResourceError, match=r"has 1000\.0 MB left"):  # Another program has taken the rest since.
        require_adapter_room([Memory("the node", GB)] * 2, room, added=GB, held=0, sharing=1)
