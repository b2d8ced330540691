"""Checkpoints that nest the decoder in a larger model: its config, and its tensors' names."""

from collections.abc import Iterable
from typing import Any

DECODER = "model."  # what a family's names begin with
HEAD = "lm_head"  # unless it is tied to the embedding
# Other spellings, and ours. The last three are those of a model saved without its head.
PREFIXES = (
    ("model.language_model.", DECODER),
    ("model.text_model.", DECODER),
    ("language_model.model.", DECODER),
    ("language_model.lm_head.", "lm_head."),
    ("backbone.", DECODER),
    *((part, DECODER + part) for part in ("layers.", "embed_tokens.", "norm.")),
)


def with_text_config(values: dict[str, Any]) -> dict[str, Any]:
    """The decoder's keys beside the wrapper's, which take precedence."""
    if not isinstance(inner := values.get("text_config"), dict):
        return values
    return values | {key: value for key, value in inner.items() if values.get(key) is None}


def foreign_prefixes(own_names: Iterable[str]) -> list[tuple[str, str]]:
    """Those to translate for a model with these names, which may itself use one."""
    names = list(own_names)
    return [pair for pair in PREFIXES if not any(name.startswith(pair[0]) for name in names)]


def usual_name(stored: str, prefixes: Iterable[tuple[str, str]]) -> str:
    for theirs, ours in prefixes:
        if stored.startswith(theirs):
            return ours + stored.removeprefix(theirs)
    return stored


def decoder_prefix(stored_names: Iterable[str]) -> str:
    """What stands for `DECODER` in a wrapper's checkpoint."""
    others = [theirs for theirs, ours in PREFIXES if ours == DECODER]
    return next((p for name in stored_names for p in others if name.startswith(p)), DECODER)
