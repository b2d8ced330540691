"""The names under which a trainer knows a model's tensors."""

from framework.architecture.tensors import Projection, Vector, Weight


def tensor_names(weight: Weight) -> list[str]:
    """Scales count as part of their matrix, and stacked experts as one tensor each."""
    if isinstance(weight, Vector):
        return [weight.name]
    has_bias = isinstance(weight, Projection) and weight.bias
    return [f"{weight.name}.weight", *[f"{weight.name}.bias"] * has_bias]
