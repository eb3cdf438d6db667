"""Where the log of a server or an actor goes, and how its lines look."""

import logging

_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def log_to_stderr(level: str) -> None:
    """Write rayspec's records from this level on to standard error, with their times, in place of any other output."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))

    logger = logging.getLogger("rayspec")
    logger.handlers = [handler]
    logger.setLevel(level.upper())
