"""The `partita` command."""

import errno
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from framework.errors import ConfigError, PartitaError
from framework.logs import configure_logging

if TYPE_CHECKING:
    from framework.config.command import Command

logger = logging.getLogger(__name__)

INTERRUPTED = 128 + signal.SIGINT
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(arguments: Sequence[str] | None = None, *, is_job: bool = False) -> NoReturn:
    """`is_job`: a sweep or a benchmark has started this process, for one run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character
    try:
        status = _run(sys.argv[1:] if arguments is None else arguments, is_job)
        sys.stdout.flush()
    except PartitaError as error:
        status = _fail(str(error), error.exit_status)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:  # as in `partita --help | head`
        _drop_output()
        status = 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        status = _fail(f"{error.filename or 'the output'} cannot be written: {error.strerror}", 1)
    sys.exit(status)


def _fail(message: str, status: int) -> int:
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()
    print(f"error: {message}", file=sys.stderr)
    return status


def _drop_output() -> None:
    """Keep Python from flushing stdout again as it exits, and from printing that failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: Sequence[str], is_job: bool) -> int:
    # Imported here, so that Ctrl-C during these imports ends cleanly too.
    from framework.config.hydra_run import register_hydra_resolver, set_verbosity
    from framework.config.printing import print_or_read

    if (command := print_or_read(arguments)) is None:
        return 0
    configure_logging()
    set_verbosity(command.hydra)
    register_hydra_resolver(command.hydra)
    if command.is_sweep and not is_job:
        from framework.sweep.run import run_sweep

        return run_sweep(command)
    _run_task(command, is_job)
    return 0


def _run_task(command: "Command", is_job: bool) -> None:
    from framework.config.hydra_run import enter_run_folder
    from framework.config.schema import Option
    from framework.planner.declarations import declared

    command.refuse_sweep_keys()
    config = command.compose()
    logger.debug("Options: %s; folders: %s", config.choices, config.origin.config_dirs)
    for key in ("prompt", "input", "output"):
        if config.task.name == "serve" and getattr(config, key) is not None:
            raise ConfigError(f"{key} has no effect on task=serve; add task=generate")
    if config.task.name in ("bench", "eval") and config.prompt is not None:
        key = "workload=file workload.path" if config.task.name == "bench" else "input"
        raise ConfigError(f"prompt has no effect on task={config.task.name}; use {key}=<file>")
    enter_run_folder(command.hydra, config, save=not is_job)
    _check_output(config.output)
    declared("task", Option(name=config.task.name, target=config.task.target))(config)


def _check_output(output: str | None) -> None:
    """Refuse a bad path now, before the task has spent minutes on its result."""
    if output is not None and (Path(output).is_dir() or not Path(output).parent.is_dir()):
        raise ConfigError(f"output={output}: name a file in a folder that exists")


if __name__ == "__main__":
    main()
