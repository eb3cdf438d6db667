"""All that decides a replica's tokens besides the request. The replicas of an engine must agree on it."""

from rayspec.errors import ModelError

Identity = dict[str, str]  # from the name of each part, as an error shows it, to its value or digest


def require_same(expected: Identity, found: Identity, whose: str, others: str) -> None:
    """Compares the parts that both know."""
    for part, value in found.items():
        if part in expected and value != expected[part]:
            raise ModelError(
                f"{whose} differs from {others} in {part} ({value}, not {expected[part]}), so its answers could "
                "differ too. Make them the same, or start a new engine."
            )
