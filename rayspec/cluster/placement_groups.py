"""Reserves placement groups. Each is named after the actor that made it, and is removed once that actor is dead."""

import asyncio
import functools
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Generic

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayspec.cluster.calls import Actor_co, Handle
from rayspec.cluster.ray_internals import actor_id, actor_is_dead
from rayspec.errors import ResourceError

Bundle = dict[str, float]

_NAME_PREFIX = "rayspec"
_ACTOR_NAMESPACE = "rayspec-actors"
# A group that a driver has made, and not an actor, has this in its name in place of an actor's id.
_NO_ACTOR = "None"


@dataclass(slots=True, frozen=True)
class NamedGroup:
    """A placement group, with the name that says who made it."""

    name: str
    reservation: PlacementGroup

    @property
    def maker_id(self) -> str:
        """The id of the actor that made the group."""
        return self.name.split("/")[1]

    def actor_options(self, resources: Bundle) -> dict[str, Any]:
        """Return the options of a `DetachedActor` that takes these resources from the group's first bundle."""
        options = in_bundle(self.reservation, 0, resources)
        return options | {"name": self.name, "namespace": _ACTOR_NAMESPACE, "lifetime": "detached"}


@dataclass(slots=True, frozen=True, eq=False)
class DetachedActor(Generic[Actor_co]):
    """An actor that outlives a restart of the actor that started it, which can then find it by its name.

    It lives in a placement group of the same name, and ends with that group.
    """

    handle: Handle[Actor_co]
    group: NamedGroup

    def stop(self) -> None:
        """End the actor, the other actors in its group, and the actors in the groups that it made."""
        ray.kill(self.handle)
        remove_placement_group(self.group.reservation)
        remove_orphaned_groups(dying=[actor_id(self.handle)])


async def reserve(
    bundles: list[Bundle], strategy: str, seconds: float, name: str = "", lifetime: str | None = None
) -> PlacementGroup:
    """Reserve devices. While the group is pending, Ray's autoscaler sees it as a demand for nodes."""
    # An actor's process can outlive its death by a moment. It may then see its workers die, and try to replace them.
    # Nothing would remove the new group.
    own_id = ray.get_runtime_context().get_actor_id()
    if own_id and actor_is_dead(own_id):
        raise ResourceError("This actor has been ended, so it reserves no devices.")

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


async def reserve_for_detached_actor(bundles: list[Bundle], strategy: str, seconds: float) -> NamedGroup:
    """Reserve the group of a `DetachedActor`."""
    # Ray removes a group once its job has ended and its maker has died, even if the maker is then restarted. That
    # suits every engine but a named one, which outlives its job.
    lifetime = None
    if ray.get_runtime_context().get_actor_name():
        lifetime = "detached"
    name = _new_name()
    reservation = await reserve(bundles, strategy, seconds, name, lifetime)
    return NamedGroup(name, reservation)


def in_bundle(reservation: PlacementGroup, index: int, resources: Bundle) -> dict[str, Any]:
    """Return the options of an actor that takes these resources from one of a group's bundles."""
    return {
        "num_cpus": resources["CPU"],
        "num_gpus": resources.get("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(reservation, index),
        "enable_task_events": False,  # Ray's store would keep a record of every step and every poll.
    }


def remove_orphaned_groups(dying: Collection[str] = ()) -> None:
    """Remove the groups that dead actors, or those with the `dying` ids, have made. That kills the workers in them."""

    @functools.cache
    def is_dead(maker_id: str) -> bool:
        if maker_id == _NO_ACTOR:
            return False
        return maker_id in dying or actor_is_dead(maker_id)

    for group in _rayspec_groups():
        if is_dead(group.maker_id):
            remove_placement_group(group.reservation)


def find_detached_actors(names: Collection[str]) -> dict[str, DetachedActor[Any]]:
    """After a restart, find this actor's detached actors that have these names, and end all its others."""
    own_id = ray.get_runtime_context().get_actor_id()
    living_names = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}

    found: dict[str, DetachedActor[Any]] = {}
    for group in _rayspec_groups():
        if group.maker_id != own_id:
            continue
        if group.name in names and group.name in living_names:
            handle = ray.get_actor(group.name, _ACTOR_NAMESPACE)
            found[group.name] = DetachedActor(handle, group)
        else:
            remove_placement_group(group.reservation)
    return found


def _new_name() -> str:
    maker_id = ray.get_runtime_context().get_actor_id() or _NO_ACTOR
    return f"{_NAME_PREFIX}/{maker_id}/{uuid.uuid4().hex}"


def _rayspec_groups() -> Iterator[NamedGroup]:
    """Yield the cluster's placement groups that rayspec has made and not yet removed."""
    for group_id, group in placement_group_table().items():
        if group["name"].startswith(f"{_NAME_PREFIX}/") and group["state"] != "REMOVED":
            reservation = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)))
            yield NamedGroup(group["name"], reservation)
