"""The part of an engine that runs in its user's process."""
