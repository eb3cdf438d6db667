"""Reserves placement groups. Each is named after the actor that made it, and is removed once that actor is dead."""

import asyncio
import functools
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayspec.cluster.ray_internals import actor_id, actor_is_dead
from rayspec.errors import ResourceError

_PREFIX = "rayspec"
_NAMESPACE = "rayspec-actors"


async def reserve(
    bundles: list[dict[str, float]], strategy: str, seconds: float, name: str = "", lifetime: str | None = None
) -> PlacementGroup:
    """Reserve devices. While the group is pending, Ray's autoscaler sees it as a demand for nodes."""
    reservation = placement_group(bundles, strategy, name or _new_name(), lifetime)
    try:
        await asyncio.wait_for(reservation.ready(), seconds)
    except asyncio.CancelledError:
        remove_placement_group(reservation)
        raise
    except TimeoutError:
        remove_placement_group(reservation)
        free = {name: amount for name, amount in ray.available_resources().items() if name in ("CPU", "GPU")}
        raise ResourceError(
            f"Ray could not reserve {len(bundles)} x {bundles[0]} in {seconds:g} s; {free or 'nothing'} is free. "
            "Free some devices, ask for fewer, or raise timeouts.placement if nodes are still to come."
        ) from None
    return reservation


def in_bundle(reservation: PlacementGroup, index: int, bundle: dict[str, float]) -> dict[str, Any]:
    """The options of an actor that takes these resources of one of a group's bundles."""
    strategy = PlacementGroupSchedulingStrategy(reservation, index)
    return {
        "num_cpus": bundle["CPU"],
        "num_gpus": bundle.get("GPU", 0),
        "scheduling_strategy": strategy,
        "enable_task_events": False,  # Ray's store would keep a record of every step and every poll.
    }


@dataclass(slots=True, frozen=True, eq=False)
class DetachedActor:
    """An actor that outlives a restart of the one that started it, which can then find it by its name.

    It lives in a placement group of that name, and ends with it.
    """

    name: str
    handle: Any
    reservation: PlacementGroup

    @classmethod
    async def start(
        cls,
        create: Callable[[dict[str, Any], PlacementGroup], Any],
        bundles: list[dict[str, float]],
        takes: dict[str, float],
        strategy: str,
        seconds: float,
    ) -> Self:
        """Reserve a group, and call `create` with the options of an actor that `takes` from its first bundle."""
        # Ray removes a group once its job has ended and its maker has died, even if that is restarted. That suits
        # every engine but a named one, which outlives its job.
        lifetime = "detached" if ray.get_runtime_context().get_actor_name() else None
        reservation = await reserve(bundles, strategy, seconds, name := _new_name(), lifetime)
        options = in_bundle(reservation, 0, takes) | {"name": name, "namespace": _NAMESPACE, "lifetime": "detached"}
        return cls(name, create(options, reservation), reservation)

    def stop(self) -> None:
        """End the actor, the others in its group, and those in the groups that it made."""
        ray.kill(self.handle)
        remove_placement_group(self.reservation)
        sweep([actor_id(self.handle)])


def sweep(dying: Collection[str] = ()) -> None:
    """Remove the groups of dead actors, and of those with these ids. That kills the workers in them."""
    is_dead = functools.cache(lambda maker: maker in dying or (maker != "None" and actor_is_dead(maker)))
    for _, maker, reservation in _reservations():
        if is_dead(maker):
            remove_placement_group(reservation)


def find_lasting_actors(names: Collection[str]) -> dict[str, DetachedActor]:
    """After a restart, return those of this actor's lasting actors that have these names. The others are ended."""
    found, own = {}, ray.get_runtime_context().get_actor_id()
    alive = {each["name"] for each in ray.util.list_named_actors(all_namespaces=True)}
    for name, maker, reservation in _reservations():
        if maker == own and name in names and name in alive:
            found[name] = DetachedActor(name, ray.get_actor(name, _NAMESPACE), reservation)
        elif maker == own:
            remove_placement_group(reservation)
    return found


def _new_name() -> str:
    return f"{_PREFIX}/{ray.get_runtime_context().get_actor_id()}/{uuid.uuid4().hex}"


def _reservations() -> Iterator[tuple[str, str, PlacementGroup]]:
    """Yield each of rayspec's groups, after its name and the id of the actor that made it."""
    for group_id, group in placement_group_table().items():
        prefix, _, rest = group["name"].partition("/")
        if prefix == _PREFIX and group["state"] != "REMOVED":
            yield group["name"], rest.partition("/")[0], PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)))
