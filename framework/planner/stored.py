"""Recognising the format in which a checkpoint's weights are stored."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from framework.errors import ConfigError
from framework.planner.formats import Fp8Block
from framework.planner.plan import UNQUANTIZED

Settings = Mapping[str, Any]
BLOCK = [Fp8Block.block, Fp8Block.block]


@dataclass(frozen=True)
class Stored:
    format: str = UNQUANTIZED
    skip: tuple[str, ...] = ()  # regular expressions for the modules that are not quantised


def recognize(config: Settings, modelopt: Settings, tensors: Mapping[str, str | None]) -> Stored:
    """From config.json, then hf_quant_config.json, then the tensors' names and dtypes."""
    try:
        if settings := config.get("quantization_config") or config.get("compression_config"):
            usual = "compressed-tensors" if "config_groups" in settings else None
            method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else usual)
            if method not in READERS:
                _refuse(f"has quant_method={method}", f"the known ones are {', '.join(READERS)}")
            return READERS[method](settings)
        if modelopt:
            return _modelopt(modelopt)
    except (AttributeError, TypeError, LookupError, re.error) as error:
        raise ConfigError(f"the checkpoint's quantization_config is malformed ({error})") from None
    return _undeclared(tensors)


def _refuse(found: str, detail: str = "Partita does not run that yet") -> NoReturn:
    raise ConfigError(
        f"model.path: the checkpoint {found}; {detail}. Use the model's 16-bit checkpoint, "
        "which quant=w8a8_int8 or quant=fp8_block converts as it loads"
    )


def _fp8(settings: Settings) -> Stored:
    block = settings.get("weight_block_size")
    if block and list(block) != BLOCK:
        _refuse(f"has FP8 blocks of {block}", f"only {BLOCK} is supported")
    names = _names(settings, "modules_to_not_convert", "ignored_layers")
    # An entry matches whole dotted components: mlp.gate must miss mlp.gate_proj.
    skip = tuple(rf"(?:.*\.)?(?:{names})(?:\..*)?" for names in _any_of(map(_glob, names)))
    return Stored("fp8_block" if block else "fp8", skip)


def _modelopt(settings: Settings) -> Stored:
    settings = settings.get("quantization", settings)
    algorithm = settings.get("quant_algo")
    if algorithm is None:  # only its KV cache was calibrated
        return Stored()
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        _refuse(f"is ModelOpt {algorithm}")
    return Stored("fp8", _any_of(map(_glob, _names(settings, "exclude_modules", "ignore"))))


def _compressed_tensors(settings: Settings) -> Stored:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("is stored sparse")
    if settings.get("transform_config"):
        _refuse("needs online transforms")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group["weights"]]
    formats = {_group_format(group, settings.get("format")) for group in groups}
    if not formats:
        return Stored()
    if len(formats) > 1:
        _refuse(f"mixes the formats {' and '.join(sorted(formats))}")
    skip = _module_patterns(_names(settings, "ignore"))
    targets = [name for group in groups for name in _names(group, "targets")]
    if "Linear" not in targets:
        skip += (rf"(?!(?:{'|'.join(_module_patterns(targets))})\Z).*",)
    for pattern in skip:
        re.compile(pattern)
    return Stored(formats.pop(), skip)


def _group_format(group: Settings, packing: str | None) -> str:
    weights, activations = group["weights"], group.get("input_activations")
    kind, bits, strategy = weights.get("type", "int"), weights["num_bits"], weights.get("strategy")
    if (kind, bits) == ("float", 4):
        _refuse("is MXFP4" if weights.get("group_size") == 32 else "is NVFP4")
    if not activations or activations.get("num_bits", 8) > 8:
        _refuse(f"is weight-only {kind}{bits}")
    if bits != 8 or (group.get("format") or packing) == "pack-quantized":
        _refuse(f"has packed {bits}-bit weights")
    if not weights.get("symmetric", True):
        _refuse("has asymmetric weights")
    if kind == "float" and strategy == "block" and list(weights["block_structure"]) == BLOCK:
        return "fp8_block"
    if strategy not in ("tensor", "channel"):
        _refuse(f"scales its weights by {strategy} {weights.get('block_structure') or ''}".strip())
    if kind == "float":
        return "fp8"
    if not activations.get("symmetric", True):
        _refuse("has asymmetric int8 activations")
    if not activations.get("dynamic"):
        _refuse("has static int8 activation scales")
    return "w8a8_int8"


def _undeclared(tensors: Mapping[str, str | None]) -> Stored:
    """Some converters leave config.json silent: DeepSeek-R1-Channel-INT8's does."""
    suffixes = {name.rpartition(".")[2] for name in tensors}
    dtypes = {dtype for name, dtype in tensors.items() if name.endswith(".weight")}
    if suffixes & {"weight_scale_2", "weight_global_scale"}:
        _refuse("is NVFP4")
    if suffixes & {"qweight", "weight_packed"} or "U8" in dtypes:
        _refuse("has packed weights")
    if "weight_scale_inv" in suffixes:
        name, scale = "fp8_block", "_scale_inv"
    elif "weight_scale" in suffixes:
        name, scale = "fp8" if "F8_E4M3" in dtypes else "w8a8_int8", "_scale"
    else:
        if dtypes & {"I8", "F8_E4M3", "F8_E5M2"}:
            _refuse("has 8-bit weights", "it lacks their weight_scale tensors")
        return Stored()
    if "I8" in dtypes and suffixes & {"input_scale", "input_zero_point"}:
        _refuse("has static int8 activation scales")
    weights = (tensor for tensor in tensors if tensor.endswith(".weight") and "norm" not in tensor)
    plain = (weight for weight in weights if weight + scale not in tensors)
    return Stored(name, _any_of(re.escape(weight.removesuffix(".weight")) for weight in plain))


def _names(settings: Settings, *keys: str) -> list[str]:
    found = [settings.get(key) or [] for key in keys]
    return [name for names in found for name in ([names] if isinstance(names, str) else names)]


def _glob(name: str) -> str:
    return re.escape(name).replace(r"\*", ".*")


def _module_patterns(names: list[str]) -> tuple[str, ...]:
    """compressed-tensors' names: exact, a class, or `re:` and a regex anchored at the start."""
    regexes = tuple(f"(?:{name[3:]}).*" for name in names if name.startswith("re:"))
    exact = (name for name in names if not name.startswith("re:"))
    return regexes + _any_of(".*" if name == "Linear" else re.escape(name) for name in exact)


def _any_of(patterns: Iterable[str]) -> tuple[str, ...]:
    """One pattern for the lot, since every expert's name is tested against it."""
    joined = "|".join(patterns)
    return (joined,) if joined else ()


READERS: dict[Any, Callable[[Settings], Stored]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
