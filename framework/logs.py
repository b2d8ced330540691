"""One log format for every process."""

import logging


def configure_logging() -> None:
    """Send our messages to stderr, unless the host program has set up logging of its own."""
    logger = logging.getLogger("framework")
    if logger.hasHandlers():
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library may give the root logger a handler later
