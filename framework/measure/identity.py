"""Telling whether an earlier result still holds."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec


def digest(*values: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:16]


def stamp(folder: Path, *patterns: str) -> list[tuple[str, int, int]]:
    """What changes when one of these files does, without reading them."""
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
