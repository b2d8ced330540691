"""NVIDIA ModelOpt's settings."""

import re

from framework.planner.storage import MX_BLOCK, NVFP4_BLOCK
from framework.planner.stored.description import (
    PLAIN,
    Form,
    NamedForm,
    Settings,
    Stored,
    narrowest,
    refuse,
)
from framework.planner.stored.patterns import all_but, any_of, glob, listed
from framework.spec.wrappers import HEAD, decoder_prefix

FORMATS = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "MXFP8": "mxfp8",
}
GROUPS = {"nvfp4": NVFP4_BLOCK, "mxfp4": MX_BLOCK, "mxfp8": MX_BLOCK}


def read(settings: Settings) -> Stored:
    settings = settings.get("quantization", settings)
    algorithm = settings.get("quant_algo")
    if algorithm is None:  # only its KV cache was calibrated
        return Stored()
    ignored = listed(settings, "exclude_modules", "ignore")
    skip = any_of(map(glob, ignored))
    if algorithm != "MIXED_PRECISION":
        calibrated = algorithm in ("FP8", "NVFP4")
        return Stored(_form(settings), skip, calibrated, prefix=decoder_prefix(ignored))
    layers = settings["quantized_layers"]
    names: dict[Form, list[str]] = {}
    for name, own in layers.items():
        names.setdefault(_form(own), []).append(re.escape(name))
    patterns = {form: rf"(?:{'|'.join(each)})(?:\..*)?" for form, each in names.items()}
    main = narrowest(list(patterns))
    return Stored(
        main,
        (*skip, all_but(patterns.values())),
        mixed=tuple((pattern, form) for form, pattern in patterns.items() if form != main),
        prefix=decoder_prefix(layers),
        head=next((_form(own) for name, own in layers.items() if name.endswith(HEAD)), PLAIN),
    )


def _form(settings: Settings) -> Form:
    if (algorithm := settings["quant_algo"]) not in FORMATS:
        refuse(f"is ModelOpt {algorithm}", f"the known kinds are {', '.join(FORMATS)}")
    format, group = FORMATS[algorithm], settings.get("group_size")
    if group and group != GROUPS.get(format, group):
        refuse(f"has {format.upper()} groups of {group}", f"only {GROUPS[format]} is supported")
    return NamedForm(format)
