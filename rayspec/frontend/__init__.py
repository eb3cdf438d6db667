"""The work on a request that is done before any model sees it, in the caller's process."""
