"""Finds each request's caller, and marks its sequences so that the engine keeps different callers' text apart."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from rayspec.api.bodies import Json
from rayspec.api.call import Call
from rayspec.errors import RequestError
from rayspec.frontend.structured_output.grammars import compiling_for
from rayspec.protocol import PackedLogitsProcessors

# The fields that can name a caller, in order of precedence, with the kind of name that each holds. The kinds are kept
# apart, so a client that may choose its own salt cannot pass for a user whom a gateway has named.
_NAMING_FIELDS = {
    "cache_salt": "salt",
    "user": "user",
    "safety_identifier": "user",
    "metadata.user_id": "user",
    "prompt_cache_key": "cache key",
}


@dataclass(slots=True, frozen=True)
class Caller:
    id: str  # A hash of the API key and the name, so that neither reaches the engine or Ray's records.
    is_named: bool

    @classmethod
    def of(cls, key_hash: bytes, body: Json) -> Self:
        name = _name_in(body)
        identity = json.dumps([key_hash.hex(), name])
        return cls(hashlib.sha256(identity.encode()).hexdigest()[:32], is_named=name is not None)

    def prepare_call(self, prepare: Callable[[Json], Call], body: Json) -> Call:
        """Prepare a call, and mark its sequences as this caller's."""
        with compiling_for(self.id):
            call = prepare(body)
        for request in call.requests:
            request.caller = self.id
            if not self.is_named:
                request.unnamed_call = call.id
                request.uses_history = len(call.requests) > 1
            if request.sampling.logits_processors:
                request.sampling.logits_processors = self._own(request.sampling.logits_processors)
        return call

    def _own(self, logits_processors: PackedLogitsProcessors) -> PackedLogitsProcessors:
        """Give rules a key of this caller's. Rules that a worker has compiled start sooner, which shows their use."""
        return dataclasses.replace(logits_processors, key=f"{self.id}:{logits_processors.key}")


def _name_in(body: Json) -> tuple[str, str] | None:
    """Return the kind and the value of the first name that a body gives."""
    for path, kind in _NAMING_FIELDS.items():
        value = _value_at(body, path)
        if isinstance(value, dict | list):
            raise RequestError(f"{path}: this names the caller, so give a string.")
        if value not in (None, ""):
            return kind, str(value)
    return None


def _value_at(body: Json, path: str) -> object:
    value: object = body
    for key in path.split("."):
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value
