"""The Hugging Face hub, with each of its failures as one sentence."""

import errno
import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import msgspec

from framework.errors import CheckpointError, ConfigError
from framework.processes import die_with_parent, import_path, waiting

GGUF = "GGUF, which Partita does not read; use the model's safetensors checkpoint"
ABANDONED_SECONDS = 60  # a partial file that has not grown for so long has lost its writer
_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_id(path: str) -> bool:
    looks_like_one = _ID.fullmatch(path) and not path.endswith(".gguf")
    return bool(looks_like_one) and not Path(path).exists()


def cached(path: str, revision: str | None, patterns: list[str]) -> Path | None:
    """The snapshot on disk, if there is one. No request is made."""
    from huggingface_hub import snapshot_download  # slow to import, and folders do without it

    try:
        found = snapshot_download(
            path, revision=revision, allow_patterns=patterns, local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return Path(str(found))


@contextmanager
def one_at_a_time(path: str) -> Iterator[None]:
    """A lock among this node's processes. File locks do nothing on Lustre, GPFS and some NFS, so
    it is the name of an abstract socket, which is also freed when its process ends."""
    name = hashlib.sha256(f"{os.getuid()} {path}".encode()).hexdigest()
    with socket.socket(socket.AF_UNIX) as lock:
        with waiting():
            while not _bind(lock, f"\0partita-{name}"):
                time.sleep(0.1)
        yield


def _bind(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def remove_abandoned(snapshot: Path) -> None:
    """The client never resumes the files of a download that was killed."""
    for file in snapshot.parents[1].glob("blobs/*.incomplete"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > ABANDONED_SECONDS:
                file.unlink()


class _Outcome(msgspec.Struct):
    folder: str = ""
    refusal: str = ""
    failure: str = ""


def download(path: str, revision: str | None, patterns: list[str]) -> Path:
    """In a process of its own: the client's threads would hold up Ctrl-C until their files end."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(os.getpid())],
        input=msgspec.json.encode((path, revision, patterns)),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": import_path()},
        start_new_session=True,  # Ctrl-C is for the parent
    )
    if child.returncode:
        raise CheckpointError(f"the download of {path} ended with status {child.returncode}")
    outcome = msgspec.json.decode(child.stdout, type=_Outcome)
    if outcome.refusal:
        raise ConfigError(outcome.refusal)
    if outcome.failure:
        raise CheckpointError(outcome.failure)
    return Path(outcome.folder)


def _check_space(path: str, revision: str | None, names: list[str]) -> None:
    """By the hub's listing, since an index's `total_size` is often wrong."""
    from huggingface_hub import constants, list_repo_tree

    if not (shards := {name for name in names if name.endswith(".safetensors")}):
        return
    with _explained(path, revision):
        listed = list_repo_tree(path, revision=revision, recursive=True)
        needed = sum(getattr(file, "size", 0) for file in listed if file.path in shards)
    if needed > (free := shutil.disk_usage(constants.HF_HUB_CACHE).free):
        raise CheckpointError(
            f"{path} needs {needed / 1e9:.1f} GB more on disk, and {free / 1e9:.1f} GB are free; "
            "make room, or set HF_HOME to a larger disk"
        )


def _fetch(path: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    _check_space(path, revision, patterns)
    with _explained(path, revision):
        folder = Path(str(snapshot_download(path, revision=revision, allow_patterns=patterns)))
    suffixes = set()
    if not any(folder.glob("*.safetensors*")):
        with suppress(Exception):  # offline, with the folder from the cache
            suffixes = {Path(name).suffix for name in list_repo_files(path, revision=folder.name)}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise ConfigError(f"model.path={path} holds {GGUF}")
    return folder


@contextmanager
def _explained(path: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # the hub's client and its transports share no base class
        causes = (error, error.__cause__)
        statuses = {getattr(getattr(c, "response", None), "status_code", None) for c in causes}
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            raise CheckpointError(
                f"{path} is gated; accept its terms on the hub, then set HF_TOKEN"
            ) from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise ConfigError(f"model.revision={revision}: {path} has no such revision") from None
        if isinstance(error, errors.HFValidationError) or statuses & {401, 403, 404}:
            raise ConfigError(
                f"model.path={path} is not a folder here, and the hub does not offer it; "
                "check the name, or set HF_TOKEN if the model is private"
            ) from None
        number = getattr(error, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT) or "No space" in str(error):
            raise CheckpointError(
                f"the disk filled up while fetching {path}; make room, or set HF_HOME elsewhere"
            ) from None
        if number in (errno.EACCES, errno.EROFS):
            raise CheckpointError(
                f"the hub's cache cannot be written to fetch {path}; set HF_HOME to another folder"
            ) from None
        raise CheckpointError(
            f"{path} is not on disk in full, and the hub cannot be reached "
            f"({type(error.__cause__ or error).__name__}); connect, or use model.path=<folder>"
        ) from None


def _main() -> None:
    die_with_parent(int(sys.argv[1]))
    try:
        with redirect_stdout(sys.stderr):
            outcome = _Outcome(str(_fetch(*msgspec.json.decode(sys.stdin.buffer.read()))))
    except ConfigError as error:
        outcome = _Outcome(refusal=str(error))
    except CheckpointError as error:
        outcome = _Outcome(failure=str(error))
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


if __name__ == "__main__":
    _main()
