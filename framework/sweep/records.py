"""What a sweep saves. Later releases may add fields, with defaults, but change none."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from framework.config.measuring import SloConfig
from framework.errors import ConfigError
from framework.measure.results import FORMAT, Result

logger = logging.getLogger(__name__)

Status = Literal["pending", "measured", "skipped", "failed", "timeout"]


class Trial(Struct, kw_only=True):
    number: int
    id: str  # changes with the resolved config, its files and the machine
    swept: list[str]
    overrides: list[str]
    status: Status = "pending"
    reason: str | None = None  # why it has no figures, or no rank
    runs: list[Result] = []
    objective: float | None = None  # the mean over the runs
    rank: int | None = None  # trials that tie share one

    @property
    def label(self) -> str:
        return " ".join(self.swept) or "as given"


class Ranking(Struct, kw_only=True):
    """Trials that did the same work under the same limits, the best first."""

    workload: str | None
    slo: SloConfig | None
    trials: list[Trial]
    noise: float | None = None  # the relative difference that counts as a tie
    winner: int | None = None  # a trial's number
    recipe: str | None = None  # a file in the sweep's folder
    serve: str | None = None  # the command that serves it
    notes: list[str] = []


class Sweep(Struct, kw_only=True):
    format: int = FORMAT
    task: str
    command: str
    date: str
    objective: str
    rankings: list[Ranking]


class _Versioned(Struct):
    format: int


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Two sweeps in one folder would overwrite each other's files."""
    try:
        (folder / "trials").mkdir(parents=True, exist_ok=True)
        lock = (folder / "trials" / ".lock").open("w")
    except OSError as error:
        raise ConfigError(
            f"hydra.sweep.dir={folder} cannot be written: {error.strerror}; name another folder"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another sweep is running in hydra.sweep.dir={folder}") from None
        except OSError:
            logger.info("%s cannot be locked; run one sweep at a time in it", folder)
        yield


def read_run(file: Path) -> Result | None:
    """None when it must be measured, or measured again."""
    try:
        data = file.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
            raise ConfigError(
                f"{file} has format {version}, from a later release; upgrade, or name another "
                "folder in hydra.sweep.dir"
            )
        return msgspec.json.decode(data, type=Result)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        logger.warning("%s cannot be read (%s), so it is measured again", file, error)
        return None
