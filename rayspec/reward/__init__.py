"""The rewards that run in an actor of their own. The target's likelihood needs none: see `scheduling.rsd`."""
