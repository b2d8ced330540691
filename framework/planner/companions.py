"""The files beside config.json that shape a model: its processor's, and sentence-transformers'.

Their values join the config under keys of the planner's own, so that the ranks read no file again.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from framework import hub
from framework.architecture import Architecture, DraftSpec
from framework.checkpoint import METADATA, read_json, read_optional, stored_tensors
from framework.errors import CheckpointError, PartitaError
from framework.spec.pooler import MODULES
from framework.spec.tower import PROCESSOR

LIBRARY = "sentence_transformers."
USUAL_POOLING = {"type": f"{LIBRARY}models.Pooling", "path": "1_Pooling"}
TOWER = "vision_config"


def read_companions(path: str, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    bare = any(str(name).endswith("Model") for name in config.get("architectures") or ())
    lacks_processor = config.get(TOWER) and not any(folder.glob("*processor_config.json"))
    if hub.is_id(path) and (lacks_processor or (bare and not (folder / "modules.json").exists())):
        with suppress(PartitaError):  # another program may have fetched only some of the files
            hub.download(path, folder.name, METADATA)
    found = {PROCESSOR: _processor(folder) if config.get(TOWER) else {}, MODULES: _modules(folder)}
    if (bare or found[MODULES]) and (tensors := stored_tensors(folder)):
        found[MODULES]["has_lm_head"] = any("lm_head." in name for name in tensors)
    return {key: values for key, values in found.items() if values}


def as_running(values: dict[str, Any], running: dict[str, Any]) -> dict[str, Any]:
    """Give an update's config the running model's companions, which a trainer seldom saves."""
    kept = {key: running[key] for key in (PROCESSOR, MODULES) if key in running}
    return values | kept | ({} if running.get(TOWER) else {TOWER: None})


def module_files(
    path: str, folder: Path, architecture: Architecture | DraftSpec
) -> Iterator[tuple[str, Path]]:
    """The weights of the pooler's own modules, each with what its tensors' names begin with."""
    pooler = architecture.pooler if isinstance(architecture, Architecture) else None
    for name in pooler.folders if pooler else ():
        file = folder / name / "model.safetensors"
        if hub.is_id(path) and not file.is_file():
            hub.download(path, folder.name, [f"{name}/{file.name}"])
        if not file.is_file():
            raise CheckpointError(
                f"{file} is missing; .bin files can run code and are never read, so save the "
                "model again with sentence-transformers"
            )
        yield f"{name}.", file


def _processor(folder: Path) -> dict[str, Any]:
    nested = read_optional(folder / "processor_config.json").get("image_processor")
    return (
        nested if isinstance(nested, dict) else read_optional(folder / "preprocessor_config.json")
    )


def _modules(folder: Path) -> dict[str, Any]:
    file = folder / "modules.json"
    if not (file.is_file() or (folder / USUAL_POOLING["path"] / "config.json").is_file()):
        return {}
    modules = []
    try:
        for entry in json.loads(file.read_bytes()) if file.is_file() else [USUAL_POOLING]:
            kind, place = entry["type"], PurePosixPath(entry["path"])
            kind = kind.rpartition(".")[2] if kind.startswith(LIBRARY) else kind
            if place.is_absolute() or ".." in place.parts:
                raise ValueError(f"{place} is outside the model's folder")
            if kind != "Transformer":
                read = read_json if kind in ("Pooling", "Dense", "LogitScore") else read_optional
                values = read(folder / place / "config.json")
                modules.append({"kind": kind, "path": str(place), "config": values})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{file} is not a list of modules: {error}") from None
    return {
        "listed": file.is_file(),
        "modules": modules,
        "transformer": read_optional(folder / "sentence_bert_config.json"),
        "settings": read_optional(folder / "config_sentence_transformers.json"),
        "tokenizer_length": read_optional(folder / "tokenizer_config.json").get("model_max_length"),
    }
