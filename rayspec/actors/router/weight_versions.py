"""Tells the dispatcher which weights and which adapter each request runs on."""

from rayspec.actors.router.change_log import CommittedVersion
from rayspec.actors.router.state import RouterState
from rayspec.errors import RequestError
from rayspec.models.hub.digests import fingerprint_of
from rayspec.planning.fingerprint import FingerprintParts
from rayspec.planning.model_state import unknown_adapter
from rayspec.protocol import EngineRequest, WeightVersion
from rayspec.router.versions import Superseded, Versions


class WeightVersions(Versions):
    """Reads the router's committed models."""

    def __init__(self, router: RouterState, front_end: tuple[object, ...]) -> None:
        """`front_end` is what decides tokens besides the replicas, for the fingerprint."""
        self._router = router
        self._front_end = front_end
        # The fingerprint takes long to compute, so it is kept together with the parts that it was computed from.
        self._fingerprint = ""
        self._fingerprinted_parts: FingerprintParts | None = None

    @property
    def committed(self) -> CommittedVersion:
        models = self._router.committed
        if models.fingerprint_parts != self._fingerprinted_parts:
            self._fingerprint = fingerprint_of(models.fingerprint_parts, *self._front_end)
            self._fingerprinted_parts = dict(models.fingerprint_parts)
        return CommittedVersion(models.versions["target"], self._fingerprint)

    def bind(self, request: EngineRequest, began_on: WeightVersion | None) -> None:
        """Look up a request's adapter. A call that has tokens keeps its adapter, even if the name has moved since."""
        if began_on and not self._may_continue(began_on):
            raise Superseded("The weights were updated while its client was out of reach.")
        if request.lora is None:
            return

        models = self._router.committed
        if request.adapter_digest:
            number = models.number_of(request.adapter_digest)
            if number is None or number not in self._router.wanted.adapters:
                raise Superseded("Its adapter was replaced or removed while its client was out of reach.")
        else:
            number = models.names.get(request.lora)
            if number is None:
                raise RequestError(f"lora: {unknown_adapter(request.lora, models.names)}")
        request.adapter = number
        request.adapter_digest = models.digest_of(number)

    def weight_version(self, request: EngineRequest) -> WeightVersion:
        return _with_adapter(self.committed, request.adapter_digest)

    def _may_continue(self, began_on: WeightVersion) -> bool:
        """Return whether an answer that began on these weights may go on under the committed ones."""
        allowed = [self.committed, *self._router.change_log.kept_versions]
        return any(_with_adapter(version, began_on.adapter_digest) == began_on for version in allowed)


def _with_adapter(version: CommittedVersion, adapter_digest: str) -> WeightVersion:
    """Identify the weights of a request. The digest is empty if the request has no adapter."""
    fingerprint = version.fingerprint
    if adapter_digest:
        fingerprint = fingerprint_of(fingerprint, adapter_digest)
    return WeightVersion(version.number, fingerprint, adapter_digest)
