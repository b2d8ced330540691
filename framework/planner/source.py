"""Which checkpoint a config means, and what is known of it before its weights are read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from framework.architecture import Architecture
from framework.checkpoint import (
    fetch_metadata,
    has_weights,
    read_json,
    read_optional,
    stored_tensors,
)
from framework.config.schema import Config, ModelSection, Option
from framework.errors import ConfigError
from framework.planner.adapters import AdapterConfig
from framework.planner.companions import TOWER, read_companions
from framework.planner.declarations import declared
from framework.planner.plan import Checkpoint, SpeculationPlan
from framework.planner.settings import describe, read_settings
from framework.planner.speculation import find_draft
from framework.planner.stored import recognize
from framework.planner.stored.description import NamedForm, Stored
from framework.planner.stored.patterns import plain_modules
from framework.spec.tower import PROCESSOR
from framework.spec.wrappers import HEAD, decoder_prefix

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
QUANTIZED_TENSORS = (".weight_scale", ".weight_scale_inv", ".weight_packed", ".qweight")
# With nothing independent to compare them with, we could not tell a wrong answer.
UNVERIFIABLE = {
    "deepseek_v41": "DeepSeek V4.1",
    "deepseek_v41_text": "DeepSeek V4.1",
    "kimi_k3": "Kimi K3",
}


@dataclass(frozen=True, kw_only=True)
class Source:
    checkpoint: Checkpoint
    architecture: Architecture
    stored: Stored
    on_disk: bool | None  # whether the weights are; None when only the preset was consulted
    speculation: SpeculationPlan | None = None
    notes: tuple[str, ...] = ()


def checkpoint_path(model: ModelSection, quant: str) -> str:
    if model.path:
        return model.path
    if model.preset is None:
        raise ConfigError("model.path is unset; give a folder or a hub id, or use model=smollm2")
    # A revision belongs to one repository, so it keeps the preset's own.
    return (
        model.preset.path
        if model.revision
        else model.preset.quantized.get(quant, model.preset.path)
    )


def find_source(config: Config, *, trust_preset: bool) -> Source:
    """With `trust_preset`, a preset stands in for its checkpoint's files: nothing is fetched."""
    model, preset = config.model, config.model.preset
    path = checkpoint_path(model, config.quant.name)
    random = model.weights == "random"
    on_disk, folder = None, None
    overrides = model.config_overrides | ({TOWER: None} if model.images is False else {})
    if preset and trust_preset:
        values = read_settings(preset.config, overrides, model.max_len)
        own = path == preset.path
        stored = recognize(values, {}, {}) if own else Stored(NamedForm(config.quant.name))
    else:
        if model.revision and Path(path).is_dir():
            raise ConfigError(f"model.revision={model.revision}: a folder has none; use null")
        folder = fetch_metadata(path, model.revision)
        values = read_settings(read_json(folder / "config.json"), overrides, model.max_len)
        _family(config, values)  # an unknown architecture is the first thing to hear about
        values = read_companions(path, folder, values) | values
        stored, on_disk = _read_stored(folder, values, random), has_weights(folder)
    checkpoint = Checkpoint(
        path=path,
        revision=model.revision,
        random_weights=random,
        family=str(_family(config, values).target),
        config=values,
    )
    try:
        architecture, notes = describe(checkpoint)
        if folder and not random and (why := _why_no_tower(architecture, folder)):
            checkpoint = structs.replace(checkpoint, config=values | {TOWER: None})
            architecture, notes = describe(checkpoint)
            notes += (f"Images are off: {why}",)
    except (TypeError, AttributeError, LookupError, ArithmeticError, ValueError) as error:
        raise ConfigError(
            f"the config.json of {path} holds a value that {checkpoint.family} cannot use "
            f"({error}); correct it there or with model.config_overrides"
        ) from error
    if model.images and architecture.tower is None:
        raise ConfigError(f"model.images=true: {path} has no vision tower that Partita runs")
    if folder and architecture.tower and PROCESSOR not in values:
        notes += ("The checkpoint has no preprocessor_config.json, so images get the usual sizes",)
    for folder_name in config.lora.adapters.values():
        AdapterConfig.read(folder_name, config.lora.max_rank)
    return Source(
        checkpoint=checkpoint,
        architecture=architecture,
        stored=stored,
        on_disk=on_disk,
        notes=notes,
        speculation=find_draft(config, architecture),
    )


def _why_no_tower(architecture: Architecture, folder: Path) -> str | None:
    """Why the checkpoint's tower cannot run. Such a checkpoint still serves text."""
    if not (architecture.tower and (names := stored_tensors(folder))):
        return None
    if not (own := list(filter(re.compile(architecture.tower.names).fullmatch, names))):
        return "the checkpoint has no weights for its vision tower"
    quantized = any(name.endswith(QUANTIZED_TENSORS) for name in own)
    return "the checkpoint's vision tower is quantised" if quantized else None


def _read_stored(folder: Path, values: dict[str, Any], random: bool) -> Stored:
    modelopt = read_optional(folder / "hf_quant_config.json")
    stated = modelopt or any(values.get(key) for key in QUANTIZATION_KEYS)
    names = stored_tensors(folder) if stated or not random else {}
    stored = recognize(values, modelopt, {} if stated else names, str(folder))
    if not names:
        return stored
    modules = (name.rpartition(".")[0] for name in names if name.endswith(QUANTIZED_TENSORS))
    stored = stored.with_head(next((m for m in modules if m.rpartition(".")[2] == HEAD), None))
    unlisted = stored.packer != "compressed-tensors"  # GPTQ and AWQ need not list what they leave
    if not (stored.skip or stored.mixed or unlisted):
        return stored
    skip = stored.skip + (plain_modules(names) if unlisted else ())
    return replace(stored, skip=skip, prefix=decoder_prefix(names))


def _family(config: Config, values: dict[str, Any]) -> Option:
    families, model_type = config.catalog.family, values.get("model_type")
    if not isinstance(model_type, str) or model_type not in families:
        if name := UNVERIFIABLE.get(str(model_type)):
            raise ConfigError(
                f"model.path: {name} (model_type={model_type}) is not supported, since it has no "
                "independent reference to check its answers against; docs/models.md lists the "
                "models that are"
            )
        raise ConfigError(
            f"model.path: the architecture model_type={model_type} is not supported; "
            f"the supported ones are {', '.join(families)}"
        )
    declared("family", families[model_type])
    return families[model_type]
