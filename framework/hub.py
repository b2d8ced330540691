"""The Hugging Face hub, with each of its failures as one sentence."""

import errno
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import msgspec

from framework.errors import CheckpointError, ConfigError
from framework.processes import die_with_parent, import_path

GGUF = "GGUF, which Partita does not read; use the model's safetensors checkpoint"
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


def _fetch(path: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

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
