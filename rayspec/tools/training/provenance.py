"""Checks that the work in a training folder came from the models that are loaded now."""

import contextlib
from collections.abc import Callable

from torch import Tensor

from rayspec.actors.client.connection import Connection
from rayspec.actors.client.resuming import connect_for_resuming
from rayspec.config.settings import Config
from rayspec.errors import ConfigError
from rayspec.tools.training.examples import Example, read_shards
from rayspec.tools.training.recipe import Recipe

_FINGERPRINT_FILE = "fingerprint.txt"
# Torch's kernels vary in their last bits, so states count as the same within this fraction of their norm.
_STATE_TOLERANCE = 0.01


def connect_to_target(recipe: Recipe, config: Config, address: str | None, undo: contextlib.ExitStack) -> Connection:
    """Launch the engine with which the folder's work was done, or refuse the folder."""

    def continues_training(connection: Connection) -> bool:
        if not _has_work(recipe):
            return True
        recorded = _recorded_fingerprint(recipe)
        if recorded is None:  # Only a folder from the time when float32 was the default can have no fingerprint.
            return connection.handle.topology.target.activations == "float32"
        return recorded == connection.handle.fingerprint

    connection = connect_for_resuming(config, address, undo, continues_training)
    require_fingerprint(recipe, connection.handle.fingerprint)
    return connection


def require_fingerprint(recipe: Recipe, fingerprint: str) -> None:
    """Refuse a folder whose states, checkpoint or drafter were made under another fingerprint."""
    # An earlier release kept the fingerprint among the states, so a folder whose states were deleted may have none.
    if _has_work(recipe) and _recorded_fingerprint(recipe) not in (None, fingerprint):
        raise _made_by_another("target", recipe)


def record_fingerprint(recipe: Recipe, fingerprint: str) -> None:
    """Keep the fingerprint outside the folder of states, which users delete when they are done."""
    path = recipe.output / _FINGERPRINT_FILE
    unfinished = path.with_suffix(".part")
    unfinished.write_text(fingerprint)
    unfinished.replace(path)


def require_same_states(recipe: Recipe, compute_states: Callable[[Example], dict[str, Tensor]]) -> None:
    """Compute the states of the first and last stored examples again, and refuse the folder if they differ.

    This covers what a fingerprint cannot: the draft head of `--fit length`, and the oldest folders, which have none.
    """
    examples = read_shards(recipe.states)
    for example in examples[:1] + examples[-1:]:
        for kind, computed in compute_states(example).items():
            stored = example.state(kind).float()
            same_shape = computed.shape == stored.shape
            if not same_shape or (computed - stored).norm() > _STATE_TOLERANCE * stored.norm():
                raise _made_by_another("draft head" if kind == "draft" else "target", recipe)


def _has_work(recipe: Recipe) -> bool:
    has_shards = any(recipe.states.glob("*.safetensors"))
    has_drafter = any(path.exists() for path in (recipe.checkpoint, recipe.last_file) if path)
    return has_shards or has_drafter


def _recorded_fingerprint(recipe: Recipe) -> str | None:
    # A folder from an earlier release has the file among its states.
    for folder in recipe.output, recipe.states:
        path = folder / _FINGERPRINT_FILE
        if path.is_file():
            return path.read_text()
    return None


def _made_by_another(model: str, recipe: Recipe) -> ConfigError:
    return ConfigError(
        f"{recipe.output} holds the work of a {model} with other weights or settings. Choose another folder."
    )
