"""The Hugging Face hub, with each of its failures as one sentence."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from framework.errors import CheckpointError, ConfigError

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


def download(path: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _explained(path, revision):
        return Path(str(snapshot_download(path, revision=revision, allow_patterns=patterns)))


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
