"""The commands that only print: help, versions, configs, completions and translations."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

from framework.config.command import Command
from framework.config.describe import as_yaml, help_text
from framework.config.flags import BARE
from framework.config.hydra_flags import complete, show_config, show_info
from framework.config.hydra_run import register_hydra_resolver
from framework.config.migrate.pasted import read_pasted
from framework.config.migrate.translate import translate
from framework.errors import ConfigError


def print_or_read(arguments: Sequence[str]) -> Command | None:
    """Answer a command that only prints, and return None. Return any other, to be run."""
    if pasted := read_pasted(arguments):
        translation = translate(pasted)
        print(translation.command, flush=True)
        for line in translation.remarks:
            print(line, file=sys.stderr)
        return None
    command = Command(arguments)
    flags, library, overrides = command.flags, command.library, command.overrides
    if flags.help:
        print(help_text(flags.config_dir))
    elif flags.version:
        print(f"partita {_version()}")
    elif flags.shell_completion:
        _complete(command)
    elif flags.info:
        show_info(library, overrides, flags.info)
    elif flags.cfg == BARE and not flags.package:
        register_hydra_resolver(command.hydra)
        print(as_yaml(command.compose()), end="")
    elif flags.cfg:
        part = "job" if flags.cfg == BARE else flags.cfg
        show_config(library, overrides, part, flags.package, resolve=flags.resolve)
    else:
        return command
    return None


def _version() -> str:
    try:
        return metadata.version("partita")
    except metadata.PackageNotFoundError:
        return "(a checkout that is not installed)"


def _complete(command: Command) -> None:
    """The line being typed has flags of its own, such as --config-dir."""
    if not any(each.startswith("query=") for each in command.overrides):
        complete(command.library, command.overrides, "")
        return
    line = os.environ.get("COMP_LINE", "")
    words = line.split()
    with suppress(ConfigError):  # half a line gets no offers, and no message in the middle of it
        typing = Command(words[2:] if words[1:] and words[1].endswith(".py") else words[1:])
        typed = " ".join(typing.overrides) + " " * line.endswith(" ")
        complete(typing.library, command.overrides, typed)
