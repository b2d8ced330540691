"""From a caller's sampling values to ones that are safe in 32-bit arithmetic."""

from collections.abc import Mapping
from typing import Any

from framework.frontend.checks import check_range, check_token_ids
from framework.frontend.request import Params
from framework.protocol import Sampling

RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 1000),
    "top_k": (-1, float("inf")),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
_GREEDY_BELOW = 1e-5  # dividing logits by less would overflow


def resolve_sampling(params: Params, defaults: Mapping[str, Any], vocabulary: int) -> Sampling:
    """Everything but the seed, which differs by sequence."""
    values = dict(defaults)
    for name, bounds in RANGES.items():
        if (value := getattr(params, name)) is not None:
            check_range(name, value, *bounds)
            values[name] = value
    if values["temperature"] < _GREEDY_BELOW:
        values["temperature"] = 0.0
    if not 0 < values["top_k"] < vocabulary:
        values["top_k"] = 0
    if values["top_p"] * vocabulary <= 1:  # the likeliest token alone has that much
        values["top_k"], values["top_p"] = 1, 1.0
    if params.seed is not None:
        check_range("seed", params.seed, -(2**63), 2**64 - 1)
    check_token_ids("logit_bias", params.logit_bias, vocabulary)
    biases = params.logit_bias.values()
    for bias in (min(biases), max(biases)) if biases else ():
        check_range("logit_bias", bias, -100, 100)
    return Sampling(logit_bias=params.logit_bias, **values)
