"""What each weight format takes in memory and needs of the hardware."""

from typing import ClassVar

from framework.planner.hardware import Hardware

SCALE_BYTES = 4


class Format:
    implementation: ClassVar[str]  # dotted name, imported by the ranks alone
    block: ClassVar[int] = 1  # a split over ranks must fall between blocks of this size
    min_sm: ClassVar[int] = 0

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        """Bytes of one matrix with its scales, in a model whose dtype has `value_bytes`."""
        raise NotImplementedError

    @classmethod
    def why_unsupported(cls, hardware: Hardware) -> str | None:
        return hardware.why_older_than(cls.min_sm)


class Unquantized(Format):
    implementation = "framework.quant.unquantized.Unquantized"

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * columns * value_bytes


class _ScaledByRow(Format):
    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * (columns + SCALE_BYTES)


class Int8(_ScaledByRow):
    implementation = "framework.quant.channel.Int8"
    min_sm = 80


class Fp8(_ScaledByRow):
    implementation = "framework.quant.channel.Fp8"
    min_sm = 89


class Fp8Block(Format):
    implementation = "framework.quant.block.Fp8Block"
    block = 128
    min_sm = 89

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        blocks = -(-rows // cls.block) * -(-columns // cls.block)
        return rows * columns + blocks * SCALE_BYTES
