import torch
from torch import Tensor

from partita_kernels.activation_quant.reference import quantize
from partita_kernels.operands import Activations, Encoding


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """In float32, over the last axis."""
    scale = weight.float() + offset if offset else weight.float()
    x = x.float()
    mean_square = torch.linalg.vecdot(x, x).div_(x.shape[-1])  # half the operations of F.rms_norm
    return (x * scale).mul_(mean_square.add_(eps).rsqrt_().unsqueeze(-1))


def sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """[tokens, partials, width] to [tokens, width]."""
    total = partials[:, 0] if partials.shape[1] == 1 else partials.sum(1, dtype=torch.float32)
    return total.to(dtype)


def add_norm(
    partials: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    gain: float = 1.0,
    scalar: Tensor | None = None,
    offset: float = 0.0,
    encoding: Encoding = "plain",
    keep_plain: bool = False,
    out: Tensor | None = None,
) -> Activations:
    """Add gain * sum(partials) to `residual` in place, and return its norm, in `out` if given.

    `partials` is [tokens, partials, width]. With no residual, their sum alone is normed.
    A `scalar` of one value multiplies the new residual.
    """
    total = sum_partials(partials, torch.float32)
    if residual is not None:
        total = residual.add_(total, alpha=gain)
        if scalar is not None:
            total = residual.mul_(scalar)
    normed = rms_norm(total, weight, eps, offset)
    plain = normed.to(weight.dtype) if out is None else out.copy_(normed)
    return quantize(normed, encoding)._replace(plain=plain)


def mean_squares(x: Tensor, first: int, second: int) -> Tensor:
    """float32 [tokens, 2]: of the `first` columns of x, and of the `second` that follow."""
    sections = x[:, : first + second].float().split([first, second], dim=1)
    return torch.stack([section.square().mean(1) for section in sections], dim=1)


def norm_sections(x: Tensor, means: Tensor, first: Tensor, second: Tensor, eps: float) -> Tensor:
    """Norm those two sections in place, given their mean squares and their weights."""
    inverses, end = (means + eps).rsqrt(), len(first) + len(second)
    x[:, : len(first)] *= inverses[:, :1] * first
    x[:, len(first) : end] *= inverses[:, 1:] * second
    return x
