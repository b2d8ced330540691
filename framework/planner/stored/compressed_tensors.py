"""compressed-tensors' settings."""

import re

from framework.planner.storage import FP8_BLOCK, MX_BLOCK, NVFP4_BLOCK
from framework.planner.stored.description import (
    PLAIN,
    Form,
    NamedForm,
    Settings,
    Stored,
    integer_form,
    narrowest,
    refuse,
)
from framework.planner.stored.patterns import all_but, listed, module_patterns
from framework.spec.wrappers import decoder_prefix

_HEAD = re.compile(r"ParallelLMHead|.*lm_head\W*")
_TABLES = re.compile(r"Embedding|ParallelLMHead|.*(embed_tokens|lm_head)\W*")


def read(settings: Settings) -> Stored:
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        refuse("is stored sparse")
    if settings.get("transform_config"):
        refuse("needs online transforms")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group["weights"]]
    packing = settings.get("format")
    heads = (g for g in groups if any(map(_HEAD.fullmatch, listed(g, "targets"))))
    head = next((_form(group, packing) for group in heads), PLAIN)
    # The embedding's and the head's groups say nothing of the other layers.
    tables = [g for g in groups if all(map(_TABLES.fullmatch, listed(g, "targets")))]
    groups = [group for group in groups if group not in tables]
    forms = {name: _form(g, packing) for g in groups for name in listed(g, "targets")}
    if not forms:
        return Stored(head=head)
    ignored = listed(settings, "ignore")
    skip = module_patterns(ignored)
    if "Linear" not in forms:
        skip += (all_but(module_patterns(list(forms))),)
    main = forms.get("Linear") or narrowest(list(forms.values()))
    packed_tables = [g for g in tables if (g.get("format") or packing) == "pack-quantized"]
    mixed = _by_precedence(forms) if len(set(forms.values())) > 1 else ()
    mixed += tuple((".*embed_tokens", _form(group, packing)) for group in packed_tables)
    inputs = [group.get("input_activations") for group in groups]
    calibrated = all(each and each.get("dynamic") in (None, False, "local") for each in inputs)
    prefix = decoder_prefix((*ignored, *forms))
    return Stored(main, skip, calibrated, mixed, prefix=prefix, head=head)


def _by_precedence(forms: dict[str, Form]) -> tuple[tuple[str, Form], ...]:
    """The library tries whole names, then regular expressions in alphabetical order."""
    regexes = sorted(name for name in forms if name.startswith("re:"))
    whole = [name for name in forms if name != "Linear" and name not in regexes]
    lists = [([n for n in whole if forms[n] == f], f) for f in dict.fromkeys(forms.values())]
    lists += [([name], forms[name]) for name in regexes]
    return tuple((pattern, form) for names, form in lists for pattern in module_patterns(names))


def _form(group: Settings, packing: str | None) -> Form:
    weights, activations = group["weights"], group.get("input_activations")
    kind, bits, strategy = weights.get("type", "int"), weights["num_bits"], weights.get("strategy")
    size, asymmetric = weights.get("group_size"), not weights.get("symmetric", True)
    weight_only = not activations or activations.get("num_bits", 8) > 8
    if kind == "int" and (group.get("format") or packing) == "pack-quantized":
        if strategy not in (None, "group", "channel"):
            refuse(f"scales its packed weights by {strategy}")
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return integer_form(bits, size, asymmetric, act_order)
    if asymmetric:
        refuse("has asymmetric weights that are not pack-quantized")
    if (kind, bits) == ("float", 4):
        if size not in (NVFP4_BLOCK, MX_BLOCK):
            refuse(f"has FP4 groups of {size}", "NVFP4 has 16, and MXFP4 32")
        return NamedForm("nvfp4" if size == NVFP4_BLOCK else "mxfp4")
    if bits != 8:
        refuse(f"has {kind}{bits} weights that are not pack-quantized")
    scheme = "w8a16" if weight_only else None
    if (kind, strategy, size) == ("float", "group", MX_BLOCK):
        return NamedForm("mxfp8")
    by_block = (kind, strategy) == ("float", "block")
    if by_block and list(weights["block_structure"]) == [FP8_BLOCK, FP8_BLOCK]:
        return NamedForm("fp8_block", scheme)
    if strategy not in ("tensor", "channel"):
        refuse(f"scales its weights by {strategy} {weights.get('block_structure') or ''}".strip())
    if kind == "float":
        return NamedForm("fp8", scheme)
    return NamedForm("w8a16", "channel") if weight_only else NamedForm("w8a8_int8")
