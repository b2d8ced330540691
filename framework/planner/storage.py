"""How a checkpoint lays out its quantised matrices, where the tensors alone do not tell."""

from typing import Literal

from msgspec import Struct

from framework.architecture import Projection
from framework.arithmetic import cdiv

Packer = Literal["compressed-tensors", "gptq", "gptq_v2", "awq"]
WORD_BITS = 32
NVFP4_BLOCK, MX_BLOCK, FP8_BLOCK = 16, 32, 128


class IntegerForm(Struct, frozen=True):
    bits: int
    group: int  # inputs that share a scale; 0: a whole row
    asymmetric: bool = False
    act_order: bool = False  # a group's inputs are not adjacent

    @property
    def format(self) -> str:
        return f"w{self.bits}a16"

    @property
    def scheme(self) -> str:
        suffix = "_act_order" if self.act_order else "_asymmetric" if self.asymmetric else ""
        return (f"g{self.group}" if self.group else "channel") + suffix


class Storage(Struct, frozen=True):
    formats: tuple[str, ...] = ()  # all that occur
    packer: Packer = "compressed-tensors"
    integers: tuple[IntegerForm, ...] = ()  # all that occur packed into words

    @property
    def integer_suffixes(self) -> tuple[str, str, str, str]:
        """The names of the codes, the scales, the zero points and the inputs' groups."""
        if self.packer == "compressed-tensors":
            return "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"
        return "qweight", "scales", "qzeros", "g_idx"

    def integer_shapes(self, form: IntegerForm, matrix: Projection) -> tuple[tuple[int, ...], ...]:
        """In the order of `integer_suffixes`."""
        outputs, inputs, each = matrix.outputs, matrix.inputs, WORD_BITS // form.bits
        groups, short_outputs = cdiv(inputs, form.group or inputs), cdiv(outputs, each)
        if self.packer == "compressed-tensors":
            return (
                (outputs, cdiv(inputs, each)),
                (outputs, groups),
                (short_outputs, groups),
                (inputs,),
            )
        codes = (inputs, short_outputs) if self.packer == "awq" else (cdiv(inputs, each), outputs)
        return codes, (groups, outputs), (groups, short_outputs), (inputs,)
