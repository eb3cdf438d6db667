"""The parts of a replica's fingerprint: everything besides the request that decides the replica's tokens.

All replicas of an engine must have the same fingerprint.
"""

from rayspec.errors import ModelError

# A key is the name of a part, as an error shows it. A value is the part's description or digest.
FingerprintParts = dict[str, str]


def require_same(expected: FingerprintParts, found: FingerprintParts, whose: str, others: str) -> None:
    """Raise ModelError if two fingerprints differ in a part that both have.

    In the message, `whose` names the owner of `found`, and `others` names the owners of `expected`.
    """
    for part, value in found.items():
        if part in expected and value != expected[part]:
            raise ModelError(
                f"{whose} differs from {others} in {part} ({value}, not {expected[part]}), so its answers could "
                "differ too. Make them the same, or start a new engine."
            )


def identity_of(role: str, digest: str, arithmetic: str = "", canary: str = "") -> FingerprintParts:
    """Return the fingerprint parts of one model, without the parts that are not known yet.

    The arithmetic is known once the model is loaded. On a GPU, the canary is known once the model is warmed up.
    """
    parts = {
        "weights and config": digest,
        "kernels and device": arithmetic,
        "states for the canary prompt": canary,
    }
    return {f"the {role}'s {name}": value for name, value in parts.items() if value}


def without_weights(fingerprint_parts: FingerprintParts, role: str) -> FingerprintParts:
    """Return the parts that an update of one model's weights does not change."""
    changed_parts = identity_of(role, digest="any", canary="any")
    return {part: value for part, value in fingerprint_parts.items() if part not in changed_parts}
