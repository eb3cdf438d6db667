"""Finds each request's caller, and marks its sequences so that the engine keeps different callers' text apart."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from rayspec.api.bodies import Json
from rayspec.api.call import Call
from rayspec.errors import RequestError
from rayspec.frontend.structured_output.grammars import compiling_for
from rayspec.protocol import PackedLogitsProcessors

# The fields that can name a caller, in order of precedence, with the kind of name that each holds. The kinds are kept
# apart, so a client that may choose its own salt cannot pass for a user whom a gateway has named.
_KIND_BY_FIELD = {
    "cache_salt": "salt",
    "user": "user",
    "safety_identifier": "user",
    "metadata.user_id": "user",
    "prompt_cache_key": "cache key",
}
_ID_CHARACTERS = 32


class _CallerName(NamedTuple):
    kind: str
    value: str


@dataclass(slots=True, frozen=True)
class Caller:
    """An API key, together with the name that a request's body gives, if it gives one."""

    id: str  # This is a hash of the key and the name, so that neither reaches the engine or Ray's records.
    is_named: bool

    @classmethod
    def of(cls, key_hash: bytes, body: Json) -> Self:
        name = _name_in(body)
        key_and_name = json.dumps([key_hash.hex(), name])
        digest = hashlib.sha256(key_and_name.encode()).hexdigest()
        return cls(id=digest[:_ID_CHARACTERS], is_named=name is not None)

    def prepare_call(self, prepare: Callable[[Json], Call], body: Json) -> Call:
        """Prepare a call, and mark its sequences as this caller's."""
        with compiling_for(self.id):
            call = prepare(body)

        for request in call.requests:
            request.caller = self.id
            if not self.is_named:
                # Without a name, only the choices of this one call may draft from each other.
                request.unnamed_call = call.id
                request.uses_history = len(call.requests) > 1
            if request.sampling.logits_processors:
                request.sampling.logits_processors = self._with_own_key(request.sampling.logits_processors)
        return call

    def _with_own_key(self, processors: PackedLogitsProcessors) -> PackedLogitsProcessors:
        """Put the caller into the key under which workers cache compiled logits processors.

        A request starts sooner if its processors are cached, which would show that another caller has used them.
        """
        return dataclasses.replace(processors, key=f"{self.id}:{processors.key}")


def _name_in(body: Json) -> _CallerName | None:
    """Return the first name that a body gives to its caller."""
    for path, kind in _KIND_BY_FIELD.items():
        value = _value_at(body, path)
        if isinstance(value, dict | list):
            raise RequestError(f"{path}: this names the caller, so give a string.")
        if value not in (None, ""):
            return _CallerName(kind, str(value))
    return None


def _value_at(body: Json, path: str) -> object:
    """Return the value at a dotted path of a body, or None if the body has no such path."""
    value: object = body
    for key in path.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
