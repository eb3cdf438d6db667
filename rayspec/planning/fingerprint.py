"""A replica's identity: all that decides its tokens besides the request. An engine's replicas must agree on it."""

from rayspec.errors import ModelError

FingerprintParts = dict[str, str]  # from the name of each part, as an error shows it, to its value or digest


def require_same(expected: FingerprintParts, found: FingerprintParts, whose: str, others: str) -> None:
    """Raise ModelError if two identities differ in a part that both have."""
    for part, value in found.items():
        if part in expected and value != expected[part]:
            raise ModelError(
                f"{whose} differs from {others} in {part} ({value}, not {expected[part]}), so its answers could "
                "differ too. Make them the same, or start a new engine."
            )


def identity_of(role: str, digest: str, arithmetic: str = "", canary: str = "") -> FingerprintParts:
    """A model's part of an identity. It has its arithmetic once it is loaded, and on a GPU a canary once it is warm."""
    parts = {"weights and config": digest, "kernels and device": arithmetic, "states for the canary prompt": canary}
    return {f"the {role}'s {name}": value for name, value in parts.items() if value}


def without_weights(fingerprint_parts: FingerprintParts, role: str) -> FingerprintParts:
    """The parts that an update of one model's weights leaves as they are."""
    changed = identity_of(role, "any", canary="any")
    return {part: value for part, value in fingerprint_parts.items() if part not in changed}
