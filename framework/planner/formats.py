"""What each weight format takes in memory and needs of the hardware."""

from importlib.util import find_spec
from typing import Any, ClassVar

from framework.arithmetic import cdiv, round_up
from framework.planner.hardware import Hardware
from framework.planner.libraries import Library
from framework.planner.storage import MX_BLOCK, NVFP4_BLOCK, IntegerForm

SCALE_BYTES = 4
CHUNK = 64  # weight-only formats pad their inputs to these
GROUPS = (128, 64, 32, 0)  # of weight-only integers
# From 0.6 on it hands torchao a fourth tensor, which torchao 0.18 does not expect.
GEMLITE = Library(
    module="gemlite", install="pip install 'gemlite==0.5.*'", distribution="gemlite", release="0.5"
)


class Format:
    implementation: ClassVar[str]  # dotted name, imported by the ranks alone
    options: ClassVar[dict[str, Any]] = {}  # that it is built with
    block: ClassVar[int] = 1  # a split of the outputs over ranks must fall between such blocks
    column_block: ClassVar[int] = 1  # and a split of the inputs between these
    multiples: ClassVar[tuple[int, int]] = (1, 1)  # of a matrix's outputs and inputs
    min_sm: ClassVar[int] = 0
    needs_gpu: ClassVar[bool] = False
    dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float16", "float32")
    packages: ClassVar[dict[str, str]] = {}  # what it imports, and the name to install it by
    needs_input_scales: ClassVar[bool] = False  # so it cannot be converted on load
    narrow_gemms: ClassVar[bool] = False  # activations are quantised too, so they run faster
    pipelined: ClassVar[bool] = False  # its GEMMs have a pipelined kernel for Hopper
    widens: ClassVar[bool] = False  # a large step dequantises one dense matrix at a time
    holds_head: ClassVar[bool] = True  # its GEMMs can return float32
    remark: ClassVar[str] = ""  # for the plan
    schemes: ClassVar[dict[str, type["Format"]]] = {}  # by `quant.scheme`; the first is the default

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        """Bytes of one matrix with its scales, in a model whose dtype has `value_bytes`."""
        raise NotImplementedError

    @classmethod
    def part_bytes(cls, rows: int, columns: int, inputs: int, value_bytes: int) -> int:
        """The same, for `columns` of a matrix's `inputs`."""
        return cls.matrix_bytes(rows, columns, value_bytes)

    @classmethod
    def scheme_on(cls, hardware: Hardware) -> str | None:
        """The scheme to take where the first cannot run."""
        return None

    @classmethod
    def why_unsupported(cls, hardware: Hardware) -> str | None:
        if cls.needs_gpu and hardware.gpu is None:
            return "needs a CUDA GPU"
        if why := hardware.why_older_than(cls.min_sm):
            return why
        missing = [name for module, name in cls.packages.items() if find_spec(module) is None]
        return f"needs a package: pip install {' '.join(missing)}" if missing else None


class Unquantized(Format):
    implementation = "framework.quant.unquantized.Unquantized"

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * columns * value_bytes


class _ScaledByRow(Format):
    narrow_gemms = True

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * (columns + SCALE_BYTES)


class DynamicInt8(_ScaledByRow):
    implementation = "framework.quant.scaled.Int8"
    min_sm = 80
    pipelined = True


class StaticInt8(DynamicInt8):
    implementation = "framework.quant.static.StaticInt8"
    needs_input_scales = True
    pipelined = False  # a dense GEMM adds its offsets as a bias, which that kernel lacks
    remark = "with its static activation scales"

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * (columns + 2 * SCALE_BYTES)  # a row also has the zero point's offset


class Int8(DynamicInt8):
    schemes = {"dynamic": DynamicInt8, "static": StaticInt8}


class _WeightOnly(Format):
    """As `partita_kernels.weight_only.layout` holds them."""

    bits: ClassVar[int]
    group: ClassVar[int]  # 0: a whole row
    min_sm, widens = 80, True

    @classmethod
    def group_bytes(cls, value_bytes: int) -> int:
        return 1

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        padded = round_up(columns, CHUNK)
        groups = cdiv(padded, cls.group or padded)
        return rows * (padded * cls.bits // 8 + groups * cls.group_bytes(value_bytes))


class Fp8Weights(_WeightOnly):
    implementation = "framework.quant.weight_only.Fp8Weights"
    bits, group = 8, 0
    options = {"group": group}
    remark = "FP8 weights, multiplied in the model's dtype"

    @classmethod
    def group_bytes(cls, value_bytes: int) -> int:
        return SCALE_BYTES


class Fp8BlockWeights(Fp8Weights):
    group = column_block = 128
    options = {"group": group}


class _Fp8Gemms(Format):
    min_sm = 89
    narrow_gemms = pipelined = True

    @classmethod
    def scheme_on(cls, hardware: Hardware) -> str | None:
        return "w8a16" if hardware.why_older_than(cls.min_sm) else None


class Fp8ByRow(_Fp8Gemms, _ScaledByRow):
    implementation = "framework.quant.scaled.Fp8"


class Fp8(Fp8ByRow):
    schemes = {"w8a8": Fp8ByRow, "w8a16": Fp8Weights}


class Fp8ByBlock(_Fp8Gemms):
    implementation = "framework.quant.scaled.Fp8Block"
    block = column_block = 128

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        blocks = cdiv(rows, cls.block) * cdiv(columns, cls.block)
        return rows * columns + blocks * SCALE_BYTES


class Fp8Block(Fp8ByBlock):
    schemes = {"w8a8": Fp8ByBlock, "w8a16": Fp8BlockWeights}


class _Integers(_WeightOnly):
    implementation = "framework.quant.weight_only.Integers"

    @classmethod
    def group_bytes(cls, value_bytes: int) -> int:
        return value_bytes + cls.options["asymmetric"]


class _ScatteredIntegers(_Integers):
    implementation = "framework.quant.weight_only.ScatteredIntegers"
    remark = "its groups are scattered, which is slower than without act order"

    @classmethod
    def part_bytes(cls, rows: int, columns: int, inputs: int, value_bytes: int) -> int:
        padded, tables = round_up(columns, CHUNK), cdiv(inputs, cls.group) * (value_bytes + 1)
        return rows * (padded * cls.bits // 8 + tables) + 2 * padded


def _integer_schemes(bits: int) -> dict[str, type[Format]]:
    forms = [
        IntegerForm(bits, group, asymmetric) for asymmetric in (False, True) for group in GROUPS
    ]
    forms += [IntegerForm(bits, group, True, act_order=True) for group in GROUPS if group]
    return {
        form.scheme: type(
            form.scheme,
            (_ScatteredIntegers if form.act_order else _Integers,),
            {
                "bits": bits,
                "group": form.group,
                "column_block": 1 if form.act_order else form.group or 1,
                "pipelined": bits == 4 and not form.act_order,
                "options": {"bits": bits, "group": form.group, "asymmetric": form.asymmetric},
            },
        )
        for form in forms
    }


class W4a16(Format):
    schemes = _integer_schemes(4)


class W8a16(Format):
    schemes = _integer_schemes(8)


class Mxfp4(_WeightOnly):
    implementation = "framework.quant.weight_only.Microscaled"
    bits = 4
    group = column_block = MX_BLOCK
    options = {"bits": bits}
    pipelined = True


class Mxfp8(Mxfp4):
    bits = 8
    options = {"bits": bits}
    pipelined = False


class Nvfp4Unpacking(_WeightOnly):
    implementation = "framework.quant.weight_only.Nvfp4"
    bits = 4
    group = column_block = NVFP4_BLOCK
    pipelined = True

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return super().matrix_bytes(rows, columns, value_bytes) + rows * SCALE_BYTES


class Nvfp4Blackwell(Format):
    implementation = "framework.quant.blackwell.Nvfp4Blackwell"
    block, column_block = 128, 64  # the tiles of swizzled scales
    multiples = (64, 64)
    min_sm, needs_gpu = 100, True
    narrow_gemms = True
    dtypes = ("bfloat16", "float16")
    packages = {"flashinfer": "flashinfer-python"}
    needs_input_scales = True
    remark = "W4A4 through FlashInfer, a path that has never run on a Blackwell GPU"

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * columns // 2 + round_up(rows, 128) * columns // 16


class Nvfp4(Nvfp4Unpacking):
    schemes = {"w4a16": Nvfp4Unpacking, "w4a4": Nvfp4Blackwell}


class TorchaoInt8(Format):
    implementation = "framework.quant.torchao.Int8WeightOnly"
    packages = {"torchao": "torchao"}
    holds_head = False

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * (columns + SCALE_BYTES + 1)  # torchao keeps a zero point, though it is 0


class TorchaoFp8(TorchaoInt8):
    implementation = "framework.quant.torchao.Fp8WeightOnly"

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        return rows * (columns + SCALE_BYTES)


class TorchaoFp8Dynamic(TorchaoFp8):
    implementation = "framework.quant.torchao.Fp8Dynamic"
    block = column_block = 16
    multiples = (16, 16)
    min_sm, needs_gpu = 89, True
    narrow_gemms = True
    dtypes = ("bfloat16",)


class TorchaoInt4(TorchaoInt8):
    implementation = "framework.quant.torchao.Int4WeightOnly"
    block, column_block = 8, 64
    multiples = (8, 64)
    min_sm, needs_gpu = 80, True
    dtypes: ClassVar[tuple[str, ...]] = ("bfloat16",)
    padding = 1024  # torchao pads the inputs to a multiple of this, for its kernel

    @classmethod
    def matrix_bytes(cls, rows: int, columns: int, value_bytes: int) -> int:
        columns = round_up(columns, cls.padding)
        return rows * (columns // 2 + columns // cls.column_block * 2 * value_bytes)


class TorchaoGemlite(TorchaoInt4):
    implementation = "framework.quant.torchao.GemliteInt4"
    block = 64
    multiples = (64, 64)
    dtypes = ("float16",)  # torchao gives it float16 scales, whatever the weights' type
    padding = 1

    @classmethod
    def why_unsupported(cls, hardware: Hardware) -> str | None:
        return super().why_unsupported(hardware) or GEMLITE.why_unusable()


class Torchao(TorchaoInt8):
    schemes = {
        "int8_weight_only": TorchaoInt8,
        "fp8_weight_only": TorchaoFp8,
        "fp8_dynamic": TorchaoFp8Dynamic,
        "int4_weight_only": TorchaoInt4,
        "gemlite_int4": TorchaoGemlite,
    }
