"""A torch trace of the steps between two control calls."""

import time
from pathlib import Path

import torch

from framework.errors import PartitaError


class Profiler:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._active: tuple[torch.profiler.profile, Path] | None = None

    def start(self, folder: str) -> None:
        if self._active:
            raise PartitaError("a profile is already being recorded")
        Path(folder).mkdir(parents=True, exist_ok=True)
        profile = torch.profiler.profile()
        profile.start()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-rank{self._rank}.trace.json.gz"
        self._active = profile, Path(folder) / name

    def stop(self) -> None:
        if not self._active:
            raise PartitaError("no profile is being recorded")
        (profile, path), self._active = self._active, None
        profile.stop()
        profile.export_chrome_trace(str(path))
