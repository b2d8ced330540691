"""A sweep's command line: its cells, and Hydra's own keys."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hydra.core.override_parser.types import Glob, Transformer, ValueType

from framework.config.compose import Origin
from framework.config.convert import SECRET_KEYS
from framework.config.library import Library
from framework.config.overrides import TEXT_KEYS, Assignment, as_override, read_assignments
from framework.errors import ConfigError

FOLDER_KEY = "hydra.sweep.dir"
TIMEOUT_KEY = "hydra.launcher.timeout_min"
SWEEPER_KEYS = ("hydra/sweeper", "hydra.sweeper.")
JOB_KEYS = ("hydra.job.chdir", "hydra.run.dir")  # each job reads these itself

_ITEM = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\\.|[^,])+""")  # commas end one


@dataclass(frozen=True)
class Cell:
    origin: Origin
    swept: tuple[str, ...]  # the overrides that tell it from the other cells


class Space:
    def __init__(self, arguments: Sequence[str], config_dirs: Sequence[str]) -> None:
        self._config_dirs, self._library = tuple(config_dirs), Library(config_dirs)
        given = list({each.key: each for each in read_assignments(arguments)}.values())
        self.keys = {SECRET_KEYS[a.key]: a.text for a in given if a.key in SECRET_KEYS}
        hydra = {a.key: a for a in given if a.key.startswith(("hydra.", "hydra/"))}
        self._assignments = [a for a in given if a.key not in hydra and a.key not in SECRET_KEYS]
        self.axes = [a for a in self._assignments if _is_swept(a)]
        self.fixed = [str(a) for a in self._assignments if a not in self.axes]
        self.folder = _read_folder(hydra.pop(FOLDER_KEY, None))
        self.timeout_seconds = _read_timeout(hydra.pop(TIMEOUT_KEY, None))
        self.job_overrides = tuple(str(hydra.pop(key)) for key in JOB_KEYS if key in hydra)
        self.sweeper = [str(hydra.pop(key)) for key in list(hydra) if key.startswith(SWEEPER_KEYS)]
        if hydra:
            raise ConfigError(
                f"{next(iter(hydra))} has no effect; of Hydra's keys, a sweep reads {FOLDER_KEY}, "
                f"{TIMEOUT_KEY}, hydra/sweeper=optuna and {', '.join(JOB_KEYS)}"
            )

    def grid(self) -> list[Cell]:
        keys = [axis.key for axis in self.axes]
        points = product(*map(self.values, self.axes))
        return [
            self.cell(dict(zip(keys, point, strict=True)), n) for n, point in enumerate(points, 1)
        ]

    def cell(self, point: Mapping[str, str], number: int) -> Cell:
        """`point` has a value, as it would be typed, for each axis."""
        overrides = []
        for each in self._assignments:
            if each.key in point:
                overrides.append(str(Assignment(each.key, point[each.key], each.adds)))
            elif each.key == "output" and (output := each.value()):
                # out.json becomes out-1.json, so that no job overwrites another's result.
                path = Path(str(output))
                name = path.parent / f"{path.stem}-{number}{path.suffix}"
                overrides.append(as_override("output", str(name)))
            else:
                overrides.append(str(each))
        swept = tuple(f"{axis.key}={point[axis.key]}" for axis in self.axes)
        return Cell(Origin(tuple(overrides), self._config_dirs, os.getcwd()), swept)

    def origin_without_axes(self) -> Origin:
        return Origin(tuple(self.fixed), self._config_dirs, os.getcwd())

    def values(self, axis: Assignment) -> list[str]:
        parsed = axis.parse()
        if isinstance(pattern := parsed.value(), Glob):
            values = pattern.filter(self._library.options(axis.key))
        elif axis.key in TEXT_KEYS and parsed.value_type == ValueType.SIMPLE_CHOICE_SWEEP:
            values = [item.strip() for item in _ITEM.findall(axis.text)]  # 1.10 stays 1.10
        elif parsed.is_discrete_sweep():
            values = [str(value) for value in parsed.sweep_iterator(Transformer.str)]
        else:
            raise ConfigError(f"{axis} needs hydra/sweeper=optuna; or use a,b or range(1,4)")
        if not values:
            raise ConfigError(f"{axis} lists no values; use a,b or range(1,4)")
        return list(dict.fromkeys(values))

    def command(self) -> str:
        flags = [f"--config-dir={folder}" for folder in self._config_dirs]
        overrides = map(self.hide_keys, [*map(str, self._assignments), *self.sweeper])
        return shlex.join(["partita", "-m", *flags, *overrides])

    def hide_keys(self, text: str) -> str:
        """For what is saved: a key or password may also have come inside another value."""
        text = re.sub(
            r"""((?:api|admin)_key\s*:\s*)("[^"]*"|'[^']*'|[^,}]+)""", r"\1<hidden>", text
        )
        return re.sub(r"((?:\.url|\.storage)=).*[@?].*", r"\1<hidden>", text)


def _is_swept(assignment: Assignment) -> bool:
    return not assignment.literal and assignment.parse().is_sweep_override()


def _read_folder(assignment: Assignment | None) -> Path | None:
    return Path(str(assignment.value())).expanduser() if assignment else None


def _read_timeout(assignment: Assignment | None) -> float | None:
    if assignment is None:
        return None
    minutes = assignment.value()
    if type(minutes) not in (int, float) or not 0 < minutes < math.inf:
        raise ConfigError(f"{assignment}: use a number of minutes above 0")
    return 60 * float(minutes)
