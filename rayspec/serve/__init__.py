"""The OpenAI-compatible server, as a Ray Serve application."""

from rayspec.serve.deployment import build_app

__all__ = ["build_app"]
