"""Recognising the formats in which a checkpoint's weights are stored."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from framework.errors import ConfigError
from framework.planner.storage import FP8_BLOCK
from framework.planner.stored import compressed_tensors, gptq, modelopt
from framework.planner.stored.description import NamedForm, Settings, Stored, Unsupported, refuse
from framework.planner.stored.patterns import by_components, listed, plain_modules


def recognize(
    config: Settings, modelopt_file: Settings, tensors: Mapping[str, str | None], folder: str = ""
) -> Stored:
    """From config.json, then hf_quant_config.json, then the tensors' names and dtypes."""
    origin = os.path.join(folder, "config.json")
    try:
        if settings := config.get("quantization_config") or config.get("compression_config"):
            usual = "compressed-tensors" if "config_groups" in settings else None
            method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else usual)
            if method not in READERS:
                refuse(f"has quant_method={method}", f"the known ones are {', '.join(READERS)}")
            stored = READERS[method]({"expert_dtype": config.get("expert_dtype"), **settings})
            for pattern in (*stored.skip, *(pattern for pattern, _ in stored.mixed)):
                re.compile(pattern)
            return replace(stored, foreign_cache=_foreign_cache(settings))
        if modelopt_file:
            origin = os.path.join(folder, "hf_quant_config.json")
            stored = modelopt.read(modelopt_file)
            return replace(stored, foreign_cache=_foreign_cache(modelopt_file))
        origin = folder or "the checkpoint"
        return _undeclared(tensors)
    except Unsupported as error:
        raise ConfigError(
            f"model.path: {origin} {error}. Use the model's 16-bit checkpoint, which "
            "quant=w8a8_int8, quant=fp8_block or quant=w4a16 converts as it loads"
        ) from None
    except (AttributeError, TypeError, LookupError, ValueError, re.error) as error:
        raise ConfigError(
            f"the quantisation settings in {origin} are malformed ({error})"
        ) from None


def _foreign_cache(settings: Settings) -> str | None:
    settings = settings.get("quantization", settings)
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
        scheme = None if scheme.get("dynamic") is True else kind
    return None if not scheme or scheme.lower() in ("fp8", "float8") else scheme


def _exempting(format: str, settings: Settings) -> Stored:
    names = listed(settings, "modules_to_not_convert", "ignored_layers")
    # GLM-5.3-Flash lists its layers without the wrapper that its tensors' names have.
    layers = [name.removeprefix("model.") for name in names if name.startswith("model.layers.")]
    names += [f"model.language_model.{name}" for name in layers]
    skip = (by_components(names),) if names else ()
    if settings.get("expert_dtype") == "fp4":
        return Stored(NamedForm(format), skip, mixed=((r".*\.experts\..*", NamedForm("mxfp4")),))
    return Stored(NamedForm(format), skip)


def _fp8(settings: Settings) -> Stored:
    block, known = settings.get("weight_block_size"), [FP8_BLOCK, FP8_BLOCK]
    if block and list(block) != known:
        refuse(f"has FP8 blocks of {block}", f"only {known} is supported")
    return _exempting("fp8_block" if block else "fp8", settings)


def _undeclared(tensors: Mapping[str, str | None]) -> Stored:
    """Some converters leave config.json silent: DeepSeek-R1-Channel-INT8's does."""
    suffixes = {name.rpartition(".")[2] for name in tensors}
    dtypes = {dtype for name, dtype in tensors.items() if name.endswith(".weight")}
    packed = suffixes & {"qweight", "weight_packed"} or "U8" in dtypes
    if not packed and dtypes <= {"F32", "F16", "BF16"}:
        return Stored()  # a stray scale is for the loader to name
    if suffixes & {"weight_scale_2", "weight_global_scale"}:
        name, scale = "nvfp4", "_scale"
    elif packed:
        refuse("has packed weights")
    elif "weight_scale_inv" in suffixes:
        name, scale = "fp8_block", "_scale_inv"
    elif "weight_scale" in suffixes:
        name, scale = "fp8" if "F8_E4M3" in dtypes else "w8a8_int8", "_scale"
    else:
        if dtypes & {"I8", "F8_E4M3", "F8_E5M2"}:
            refuse("has 8-bit weights", "it lacks their weight_scale tensors")
        return Stored()
    calibrated = bool(suffixes & {"input_scale", "input_global_scale"})
    return Stored(NamedForm(name), plain_modules(tensors, scale), calibrated)


READERS: dict[Any, Callable[[Settings], Stored]] = {
    "fp8": _fp8,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "mxfp4": lambda settings: _exempting("mxfp4", settings),
    "mxfp8": lambda settings: _exempting("mxfp8", settings),
}
