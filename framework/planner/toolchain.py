"""What a GPU needs of its machine: a driver for torch's CUDA, and a compiler for Triton."""

import os
import re
import shutil
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from framework.errors import ConfigError
from framework.files import triton_folder

LEAST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def torch_cuda() -> str | None:
    """The CUDA that torch was built for, without importing it: "" if unknown, None for none."""
    spec = find_spec("torch")
    if not (spec and spec.origin and (file := Path(spec.origin).with_name("version.py")).is_file()):
        return ""
    found = re.search(r"^cuda\b.*= (?:None|['\"](.*)['\"])", file.read_text(), re.M)
    return found[1] if found else ""


def triton_release() -> str | None:
    try:
        return ".".join(metadata.version("triton").split(".")[:2])
    except metadata.PackageNotFoundError:
        return None


def check_driver(driver: str, newest_cuda: int) -> None:
    """`newest_cuda` is the major version that the driver runs."""
    if (built := torch_cuda()) and (needed := int(built.partition(".")[0])) > newest_cuda:
        least = f"driver {LEAST_DRIVERS[needed]}" if needed in LEAST_DRIVERS else "a later driver"
        raise ConfigError(
            f"the NVIDIA driver is {driver}, and the installed torch is built for CUDA {built}, "
            f"which needs {least} or newer; update the driver, or install a build of torch for "
            f"CUDA {newest_cuda} (see pytorch.org/get-started)"
        )


def check_compiler(cache_dir: str) -> None:
    """Triton builds C launchers. A cache that another machine has filled may hold them all."""
    if any(triton_folder(cache_dir).glob("*/*.so")):
        return
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise ConfigError(
            "Triton needs a C compiler, and neither gcc nor clang is on the PATH; install one "
            "(apt install gcc libc6-dev), or name it in CC"
        )
    if not Path(headers := sysconfig.get_path("include"), "Python.h").is_file():
        raise ConfigError(
            f"Triton needs Python's C headers, and {headers} has no Python.h; install them "
            f"(apt install python{sysconfig.get_python_version()}-dev)"
        )
