"""The HTTP server. `rayspec serve` runs its ASGI app under uvicorn, and `build_app` deploys that app on Ray Serve."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rayspec.serve.deployment import build_app

__all__ = ["build_app"]


def __getattr__(name: str) -> object:
    """Import `build_app` on first use, so that `rayspec serve` never imports Ray Serve."""
    if name != "build_app":
        raise AttributeError(f"module 'rayspec.serve' has no attribute {name!r}")
    from rayspec.serve.deployment import build_app

    return build_app
