"""Where Triton keeps what it compiles."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import triton


def use_cache_folder(folder: Path) -> bool:
    """Keep compiled kernels in `folder`. If it is read-only, only read them, and return False."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    writable = os.access(folder, os.W_OK)
    triton.knobs.cache.dir = str(folder if writable else _writable_view(folder))
    triton.knobs.compilation.store_binary_only = True
    return writable


def _writable_view(folder: Path) -> Path:
    """Links to its files. Ranks are killed and cannot tidy up, so every start uses one view."""
    view = Path(tempfile.gettempdir(), f"partita-kernels-{os.getuid()}")
    with suppress(FileExistsError):
        view.mkdir(0o700)
    found = view.lstat()
    if (found.st_uid, found.st_mode & ~stat.S_ISGID) != (os.getuid(), stat.S_IFDIR | 0o700):
        view = Path(tempfile.mkdtemp(prefix="partita-kernels-"))  # others could plant code there
    for file in folder.glob("*/*"):
        link = view / file.relative_to(folder)
        link.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(file.absolute())
    return view
