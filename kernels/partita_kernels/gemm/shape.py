"""What tuned tables know a GEMM by."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from partita_kernels.operands import Matrix

# "terms" is how the tables' format spells a GEMM whose partials the next kernel adds up.
Role = Literal["whole", "gated", "terms", "experts_up", "experts_down"]
Size = Annotated[int, Meta(ge=1)]
_FORMATS = {"int8": "w8a8_int8", "fp8": "fp8", "fp8_group": "fp8_block"}


class GemmShape(Struct, frozen=True, forbid_unknown_fields=True):
    role: Role
    format: str
    outputs: Size  # of a gated GEMM: half of the weight's rows
    inputs: Size
    experts: int = 0
    choices: int = 0

    @classmethod
    def of(cls, role: Role, weight: Matrix, choices: int = 0) -> "GemmShape":
        *experts, height, inputs = weight.values.shape
        form = _FORMATS.get(weight.encoding) or f"{8 * weight.values.itemsize}bit"
        if packing := weight.packing:
            form = "_".join((packing.codes, f"g{packing.group}", *packing.extras))
            inputs = packing.inputs
        outputs = height // 2 if role in ("gated", "experts_up") else height
        return cls(role, form, outputs, inputs, sum(experts), choices)

    @property
    def gated(self) -> bool:
        return self.role in ("gated", "experts_up")

    def __str__(self) -> str:
        experts = f"E={self.experts},top={self.choices}," if self.experts else ""
        return f"{self.role},{experts}N={self.outputs},K={self.inputs},{self.format}"
