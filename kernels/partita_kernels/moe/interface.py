"""What every MoE backend offers."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor


class MoeBackend:
    run_experts: Callable[..., Tensor]  # as in `reference.py`
    up_first: ClassVar[bool] = False  # whether it wants an expert's up rows above its gate rows
    reads_plain: ClassVar[bool] = False  # whether it needs the input unquantised too
    swizzles_mxfp4: ClassVar[bool] = False  # it runs MXFP4 itself, held as in `swizzled.py`
    in_pytorch: bool = False  # a format with expert kernels of its own then uses its reference
    reference: ClassVar[str | None] = "partita_kernels.moe.reference"  # to check it against
