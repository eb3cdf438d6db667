"""Lets code that calls a Ray actor call an object in the test's own process."""

from types import SimpleNamespace


class LocalHandle:
    """Has the interface of an actor's handle. The object's methods must be async, so that a call can be awaited."""

    def __init__(self, actor):
        self.actor = actor

    def __getattr__(self, method_name):
        return SimpleNamespace(remote=getattr(self.actor, method_name))
