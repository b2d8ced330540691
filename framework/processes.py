"""What our processes ask of the operating system."""

import ctypes
import gc
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PACKAGE_ROOT = str(Path(__file__).resolve().parents[1])
PR_SET_PDEATHSIG = 1
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


waits_for_others = threading.Event()


@contextmanager
def without_gc() -> Iterator[None]:
    """While a checkpoint's many names become objects, collections would only scan them again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def waiting() -> Iterator[None]:
    """While this process waits for another, its idleness does not mean that it is stuck."""
    waits_for_others.set()
    try:
        yield
    finally:
        waits_for_others.clear()


def import_path(folder: str = ".") -> str:
    """A PYTHONPATH with which a child imports what we can: this code, and the user's own.

    Relative entries of `sys.path` start from `folder`.
    """
    entries = (os.path.abspath(os.path.join(folder, entry)) for entry in sys.path)
    return os.pathsep.join(dict.fromkeys([PACKAGE_ROOT, *entries]))


def die_with_parent(parent: int) -> None:
    """Called first in a child. On Linux the kernel then kills it, whatever it is doing.

    Raises SystemExit if the parent has died already.
    """
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL):
        threading.Thread(target=_watch_parent, args=(parent,), daemon=True).start()
    elif os.getppid() != parent:
        raise SystemExit(1)


def _watch_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is below a server's queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def keep_freed_memory() -> None:
    """Keep glibc from unmapping a layer's activations, which the next would fault in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_TRIM_THRESHOLD, 256 << 20)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
