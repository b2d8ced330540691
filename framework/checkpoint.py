"""A checkpoint's files, from a folder or the Hugging Face hub. No torch, and none of its code."""

import json
import logging
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from framework import hub
from framework.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
METADATA = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    INDEX,
    "tokenizer*",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
]
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit


class Header(NamedTuple):
    dtype: str  # by safetensors' name
    shape: tuple[int, ...]


def read_json(path: str | Path) -> dict[str, Any]:
    try:
        values = json.loads(Path(path).read_bytes())  # given bytes, json detects the encoding
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path}, line {error.lineno}: not JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CheckpointError(f"{path}, line {line}: not UTF-8 text") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path}, line 1: expected a JSON object, in braces")
    return values


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def fetch_metadata(path: str, revision: str | None = None) -> Path:
    """The folder that holds the config, tokenizer and chat templates."""
    if hub.is_id(path):
        folder = _cached_whole(path, revision) or hub.download(path, revision, METADATA)
        if not (folder / "config.json").is_file():
            raise ConfigError(
                f"model.path={path} has no config.json on the hub; use a repository in "
                "transformers' layout, with safetensors weights"
            )
        return folder
    folder = Path(path)
    if folder.suffix == ".gguf":
        raise ConfigError(f"model.path={path} is {hub.GGUF}")
    if folder.is_file():
        raise ConfigError(f"model.path={path} is a file; use its folder, {folder.parent}")
    if not folder.is_dir():
        raise ConfigError(f"model.path={path} is neither a folder nor a hub id (owner/name)")
    if not (folder / "config.json").is_file():
        if any(folder.glob("*.gguf")):
            raise ConfigError(f"model.path={path} holds {hub.GGUF}")
        inner = next(folder.rglob("config.json"), None) if "models--" in folder.name else None
        hint = inner.parent if inner else "the folder that holds config.json and the weights"
        raise ConfigError(f"model.path={path} has no config.json; use {hint}")
    return folder


def fetch_weights(path: str, revision: str | None = None) -> list[Path]:
    """The safetensors shards that the index names, downloaded if need be."""
    folder = _download_whole(path, revision) if hub.is_id(path) else fetch_metadata(path)
    shards = _shards(folder)
    missing = [shard for shard in shards if not shard.is_file()]
    if missing and (folder / INDEX).is_file():
        raise CheckpointError(f"{missing[0]} is missing, though {INDEX} names it")
    if missing:
        if any(folder.glob("*.gguf")):
            raise CheckpointError(f"{path} holds its weights as {hub.GGUF}")
        pickled = hub.is_id(path) or any(folder.glob("*.bin")) or any(folder.glob("*.pt*"))
        advice = "use model.weights=random to run without them"
        if pickled:
            advice = ".bin files can run code and are never read, so convert them to safetensors"
        raise CheckpointError(f"{path} has no safetensors weights; {advice}")
    return shards


def _download_whole(path: str, revision: str | None) -> Path:
    if folder := _cached_whole(path, revision):
        hub.remove_abandoned(folder)
        return folder
    with hub.one_at_a_time(path):
        folder = fetch_metadata(path, revision)
        hub.remove_abandoned(folder)
        if missing := [shard for shard in _shards(folder) if not shard.is_file()]:
            logger.info("Downloading %d weight file(s) of %s", len(missing), path)
            # The folder is named after its commit, so weights and config cannot drift apart.
            hub.download(path, folder.name, [m.relative_to(folder).as_posix() for m in missing])
            hub.remove_abandoned(folder)
    return folder


def fetch_newest(path: str) -> str | None:
    """Fetch a hub model's newest commit, even if an older one is on disk, and name it.

    A folder is only checked, and has no commit.
    """
    revision = hub.download(path, None, METADATA).name if hub.is_id(path) else None
    fetch_weights(path, revision)
    return revision


def stored_tensors(folder: Path) -> dict[str, str | None]:
    """Each tensor's safetensors dtype by name, or None where its shard is not on disk yet."""
    tensors: dict[str, str | None] = dict.fromkeys(_weight_map(folder))
    for shard in _shards(folder):
        if shard.is_file():
            tensors |= {name: header.dtype for name, header in read_header(shard).items()}
    return tensors


def has_weights(folder: Path) -> bool:
    return all(shard.is_file() for shard in _shards(folder))


def _weight_map(folder: Path) -> dict[str, str]:
    if not (folder / INDEX).is_file():
        return {}
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or any(type(f) is not str for f in files.values()):
        raise CheckpointError(f"{folder / INDEX} lacks a weight_map from tensors to files")
    for name in map(PurePosixPath, set(files.values())):
        if name.is_absolute() or ".." in name.parts or name.suffix != ".safetensors":
            raise CheckpointError(f"{folder / INDEX} names {name}, not a shard in its own folder")
    return files


def _shards(folder: Path) -> list[Path]:
    if files := _weight_map(folder):
        return [folder / name for name in sorted(set(files.values()))]
    single = folder / "model.safetensors"
    return [single] if single.is_file() else sorted(folder.glob("[!.]*.safetensors")) or [single]


def read_header(shard: Path) -> dict[str, Header]:
    try:
        with shard.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length if length <= MAX_HEADER_BYTES else 0))
        header.pop("__metadata__", None)
        end = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        found = {name: Header(e["dtype"], tuple(e["shape"])) for name, e in header.items()}
    except OSError as error:
        raise CheckpointError(f"cannot read {shard}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CheckpointError(
            f"{shard} is not a safetensors file; fetch it again (in a git clone: git lfs pull)"
        ) from None
    if (size := shard.stat().st_size) < end:
        raise CheckpointError(f"{shard} is truncated, at {size} of {end} bytes; fetch it again")
    return found


def _cached_whole(path: str, revision: str | None) -> Path | None:
    """The hub is not asked about a model that is on disk: a restart must not wait for it."""
    if (folder := hub.cached(path, revision, METADATA)) is None:
        return None
    # Another program may have fetched only some of the files.
    whole = (folder / "config.json").is_file() and any(folder.glob("tokenizer*"))
    return folder if whole and has_weights(folder) else None
