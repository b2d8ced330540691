"""Attention over an FP8 cache whose keys and values were divided by a scale as they were stored.

The keys' scale joins the softmax's, and the values' multiplies the result.
"""

from framework.planner.plan import CacheScales
from partita_kernels.operands import Activations


def softmax_scale(scale: float, scales: CacheScales | None) -> float:
    return scale * scales.keys if scales else scale


def rescaled(attended: Activations, scales: CacheScales | None) -> Activations:
    """In place."""
    if scales and scales.values != 1:
        for form in (attended.plain, attended.scales):
            if form is not None:
                form.mul_(scales.values)
    return attended
