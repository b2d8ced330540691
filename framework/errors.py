"""Failures that reach the user as one message, without a traceback."""


class PartitaError(Exception):
    """Something stopped the run, and the message says what."""

    exit_status = 1


class ConfigError(PartitaError):
    """The config is refused. The message names the key and a value that would work."""

    exit_status = 2


class CheckpointError(PartitaError):
    """A checkpoint cannot be fetched or read. The message names the file or tensor."""


def error_for_status(exit_status: int, message: str) -> PartitaError:
    """Another process's failure, so that a refusal stays a refusal."""
    return (ConfigError if exit_status == ConfigError.exit_status else PartitaError)(message)
