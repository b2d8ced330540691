"""The scales that a checkpoint was calibrated with for an FP8 KV cache."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NoReturn

from torch import Tensor

from framework.architecture import Architecture, Attention, LatentAttention
from framework.errors import CheckpointError
from framework.planner.manifest.entries import Entry
from framework.planner.plan import CacheScales

SUFFIXES = (".k_scale", ".v_scale", ".kv_scale")
# ModelOpt puts them under k_proj and v_proj, and vLLM under attn.
_NAME = re.compile(
    r"(?P<layer>.*?)(?:\.(?:attn|\w+_proj))?\.(?P<of>kv|k|v)_(?P<kind>scale|zero_point)"
)

Entries = Mapping[str, Entry[Tensor]]


def read_cache_scales(model: Architecture, entries: Entries) -> dict[str, CacheScales]:
    """For every attention layer by name; or for none, if all scales are one."""
    stored, found = _stored(model, entries), {}
    for layer in _attentions(model):
        keys, values = (stored.get((layer.name, part), (1.0,))[0] for part in "kv")
        if isinstance(layer, LatentAttention):
            # They may have been measured on the expanded heads, so they can only widen the range.
            found[layer.name] = CacheScales(*[max(1.0, keys, values)] * 2)
        elif layer.kv_source:
            found[layer.name] = found[layer.kv_source]
        else:
            found[layer.name] = CacheScales(keys, values)
    return found if set(found.values()) - {CacheScales()} else {}


def check_covered(
    model: Architecture, entries: Entries, running: Mapping[str, CacheScales]
) -> None:
    """Graphs and cached pages hold the running scales, so an update cannot change them."""
    for (layer, part), (scale, label) in _stored(model, entries).items():
        if scale > (held := running.get(layer, CacheScales())["kv".index(part)]):
            raise CheckpointError(
                f"{label} asks for a scale of {scale:g}, and the FP8 cache keeps the {held:g} that "
                "it started with, which would clip; restart on these weights"
            )


def _attentions(model: Architecture) -> list[Attention | LatentAttention]:
    return model.attentions + ([model.draft.attention] if model.draft else [])


def _stored(model: Architecture, entries: Entries) -> dict[tuple[str, str], tuple[float, str]]:
    """By a layer's name and "k" or "v": the scale, and its tensor's label."""
    layers = {layer.name: layer for layer in _attentions(model)}
    found: dict[tuple[str, str], tuple[float, str]] = {}
    unused = re.compile("|".join(model.unused))
    for match, (tensor, label) in _named(entries):
        layer = layers.get(match["layer"])
        if isinstance(layer, Attention) and layer.kv_source:
            continue  # calibration never wrote these
        if layer is None and unused.fullmatch(match.string):
            continue
        if match["kind"] == "zero_point":
            if tensor.float().any():
                _refuse(label, "is not zero, and the FP8 cache is symmetric")
            continue
        # Heads may have a scale each. The largest serves them all, since FP8 has an exponent.
        least, scale = map(float, tensor.float().aminmax()) if tensor.numel() else (0.0, 0.0)
        if not (least >= 0 and math.isfinite(scale)):
            _refuse(label, "holds a scale that is NaN or out of range")
        if layer is None and scale > 1:
            _refuse(label, f"is {scale:g}, and belongs to no layer whose cache can be scaled")
        for part in match["of"] if layer and scale else ():  # zero: calibration never reached it
            gain = layer.deferred_value_gain if part == "v" and isinstance(layer, Attention) else 1
            own = (scale / gain, label)
            found[match["layer"], part] = max(own, found.get((match["layer"], part), own))
    return found


def _named(entries: Entries) -> Iterable[tuple[re.Match[str], Entry[Tensor]]]:
    names = (name for name in entries if name.endswith((*SUFFIXES, "_zero_point")))
    return ((match, entries[name]) for name in names if (match := _NAME.fullmatch(name)))


def _refuse(label: str, problem: str) -> NoReturn:
    raise CheckpointError(f"{label} {problem}; use cache.dtype=auto")
