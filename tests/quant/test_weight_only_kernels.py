import pytest
import torch

from framework.architecture import Projection
from framework.quant.weight_only import Fp8Weights, Integers, Microscaled, Nvfp4, ScatteredIntegers
from framework.weights.source import Stored
from partita_kernels.activation.reference import halves
from partita_kernels.gemm.tile import Tiles
from partita_kernels.nvfp4.codes import decode, quantize, unpack
from partita_kernels.operands import Activations
from partita_kernels.routing.reference import NO_EXPERT
from partita_kernels.weight_only import fused, layout, reference, vector
from partita_kernels.weight_only.widening import widened
from tests.support.tensors import TOLERANCES, assert_close

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
FORMATS = {
    "nvfp4": Nvfp4(),
    "mxfp4": Microscaled(4),
    "mxfp8": Microscaled(8),
    "int4_g128": Integers(4, 128, False),
    "int4_g32_asymmetric": Integers(4, 32, True),
    "int4_channel": Integers(4, 0, True),
    "int4_act_order": ScatteredIntegers(4, 64, True),
    "int8_g64": Integers(8, 64, False),
    "fp8_block": Fp8Weights(128),
    "fp8": Fp8Weights(0),
}


def uneven_values(rows, inputs):
    by_block = (0.2 + torch.rand(rows, inputs)[:, ::16]).repeat_interleave(16, 1)[:, :inputs]
    return torch.randn(rows, inputs) * by_block * (0.3 + 2 * torch.rand(rows, 1)) * inputs**-0.5


def holding(name, dtype, values):
    """`values` is [rows, inputs] or [experts, rows, inputs]. The room begins full of NaN."""
    *experts, rows, inputs = values.shape
    format = FORMATS[name].holding(Projection("", rows, inputs))
    matrix = format.allocate(tuple(experts), [range(rows)], inputs, dtype, values.device)
    for tensor in (matrix.values, matrix.scales, *matrix.extras):
        tensor.view(torch.uint8).fill_(255)
    targets = [matrix.expert(e) for e in range(*experts)] if experts else [matrix]
    for target, own in zip(targets, values.view(-1, rows, inputs), strict=True):
        format.write(target, 0, Stored(own, range(rows), range(inputs)))
        if (groups := layout.extra(target, "input_groups")) is not None:
            groups[:inputs] = groups[torch.randperm(inputs)]
    return matrix


def random_matrix(name, dtype, rows, inputs, experts=None):
    values = uneven_values((experts or 1) * rows, inputs)
    return holding(name, dtype, values.view(experts, rows, inputs) if experts else values)


def test_the_low_nibble_is_the_even_column():
    table = torch.tensor(VALUES + [-value for value in VALUES])
    found = unpack(torch.arange(256, dtype=torch.uint8)[:, None])
    assert torch.equal(found, torch.cartesian_prod(table, table).flip(1))


def test_quantising_takes_the_nearest_code(device):
    values = torch.randn(40, 256) * torch.randn(40, 16).exp().repeat_interleave(16, 1)
    values[0], values[1, :16] = 0, 0
    codes, scales, gains = quantize(values)
    steps = (scales.float() * gains[:, None]).repeat_interleave(16, 1)
    least = (values.abs()[..., None] - steps[..., None] * torch.tensor(VALUES)).abs().amin(-1)
    errors = (decode(codes, scales, gains) - values).abs()
    assert (errors <= least + 1e-6 * steps).all()
    assert errors.norm() < 0.095 * values.norm()  # always scaling to 6 gives 0.095


def test_conversion_does_not_depend_on_the_split():
    values = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    pieces = torch.cat([decode(*quantize(half)) for half in values.chunk(2, 1)], 1)
    assert torch.equal(pieces, decode(*quantize(values)))


@pytest.mark.parametrize("name", [name for name in FORMATS if "order" not in name])
def test_zeros_stay_zeros_beside_other_values(device, name):
    values = uneven_values(4, 300)
    values[0], values[1, :200] = 0, 0
    decoded = layout.decode(holding(name, torch.float16, values))
    assert not decoded[values == 0].any()
    assert torch.cosine_similarity(decoded[1:], values[1:]).min() > 0.98


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4_g32_asymmetric", "mxfp8"])
def test_every_code_decodes_exactly_in_each_kernel(dtype, name):
    """With scales that are powers of two, nothing is rounded."""
    weight = random_matrix(name, dtype, 16, 128)
    codes = torch.randperm(16 * 128).view(16, 128) % 2 ** layout.BITS[weight.packing.codes]
    weight.values[:] = layout.pack(codes.where(codes & 127 != 127, 0).byte(), weight.packing)
    exponents = torch.randint(-6, 3, weight.scales.shape)
    microscaled = weight.scales.dtype == torch.uint8
    weight.scales.copy_(exponents + 127 if microscaled else exponents.exp2())
    if name == "nvfp4":
        weight.extras[0].fill_(0.5)
    expected, x = layout.decode(weight), torch.eye(128, dtype=dtype)
    tiled = fused.matmul(x, weight, None, Tiles(64, 64, 64, 4, 2))[:, 0].T
    assert torch.equal(tiled.float(), expected)
    assert torch.equal(widened(weight).values.float(), expected)
    for column in range(0, 128, 11) if vector.suits(weight) else ():
        found = fused.linear(Activations(x[column : column + 1]), weight)
        assert torch.equal(found[0].float(), expected[:, column])


@pytest.mark.parametrize(
    ("name", "tokens", "inputs"),
    [
        *(("nvfp4", 1, 1168), ("nvfp4", 20, 336), ("nvfp4", 390, 48)),
        *(("int4_g128", 1, 4300), ("int4_g128", 9, 1100), ("int4_g128", 140, 200)),
        *(("int4_g32_asymmetric", 1, 160), ("int4_g32_asymmetric", 70, 160)),
        *(("int4_channel", 1, 72), ("int4_act_order", 1, 200), ("int4_act_order", 390, 72)),
        *(("mxfp4", 1, 352), ("mxfp4", 40, 352), ("mxfp8", 3, 160), ("int8_g64", 5, 200)),
        *(("fp8_block", 1, 300), ("fp8", 390, 72)),
    ],
)
def test_linear(dtype, name, tokens, inputs):
    weight = random_matrix(name, dtype, 144, inputs)
    x, bias = torch.randn(tokens, inputs + 8).to(dtype)[:, :inputs], torch.randn(144).to(dtype)
    expected = x.double() @ layout.decode(weight).double().T + bias
    gated = torch.nn.functional.silu(expected[:, :72]) * expected[:, 72:]
    for module in (fused, reference):
        operands = (Activations(x), weight, bias)
        assert_close(module.linear(*operands), expected, TOLERANCES[dtype])
        assert_close(module.linear_partials(*operands).sum(1), expected, TOLERANCES[dtype])
        assert_close(module.gated_linear(*operands, "silu"), gated, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("name", "tokens", "activation"),
    [
        *(("nvfp4", 2, "gelu_tanh"), ("nvfp4", 200, "gelu_tanh"), ("nvfp4", 9, "relu2")),
        *(("mxfp4", 2, "clamped_swiglu"), ("mxfp4", 90, "clamped_swiglu")),
        *(("int4_g128", 2, "relu2"), ("int4_g32_asymmetric", 9, "silu")),
        *(("int4_act_order", 2, "silu"), ("fp8_block", 9, "silu")),
    ],
)
def test_experts(dtype, name, tokens, activation):
    gate_up = random_matrix(name, dtype, 80 * halves(activation), 160, experts=5)
    down = random_matrix(name, dtype, 160, 80, experts=5)
    if activation == "clamped_swiglu":
        gate_up, down = (m._replace(bias=torch.randn(5, 160).to(dtype)) for m in (gate_up, down))
    x = Activations(torch.randn(tokens, 160).to(dtype))
    popularity = torch.tensor([4.0, 1e-9, 1.0, 1.0, 2.0]).expand(tokens, -1)
    ids, weights = torch.multinomial(popularity, 2).int(), torch.rand(tokens, 2)
    ids[0, 1] = ids[-1, 0] = NO_EXPERT
    found = fused.run_experts(x, ids, weights, gate_up, down, activation, True)
    exact = (
        m._replace(dtype=torch.float32, bias=None if m.bias is None else m.bias.float())
        for m in (gate_up, down)
    )
    expected = reference.run_experts(Activations(x.plain.float()), ids, weights, *exact, activation)
    assert_close(found.float().sum(1), expected.sum(1), TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name", ["nvfp4", "mxfp4", "int4_g128", "int4_g32_asymmetric", "int4_channel"]
)
def test_the_pipelined_kernel_on_sizes_that_no_tile_divides(dtype, name):
    with torch.device("cuda"):
        weight, bias = random_matrix(name, dtype, 2 * 1100, 2912), torch.randn(2200).to(dtype)
        for tokens in (3, 45, 100, 300):
            x = torch.randn(tokens, 2912).to(dtype)
            expected, operands = (
                x.float() @ layout.decode(weight).T + bias,
                (Activations(x), weight, bias),
            )
            gated = torch.nn.functional.silu(expected[:, :1100]) * expected[:, 1100:]
            assert_close(fused.linear_partials(*operands).sum(1), expected, TOLERANCES[dtype])
            assert_close(fused.gated_linear(*operands, "silu"), gated, TOLERANCES[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_f25_the_last_expert_of_a_tensor_past_32_bits(tokens):
    with torch.device("cuda"):
        matrices = []
        for rows, inputs in ((4096, 4608), (4608, 2048)):
            one = random_matrix("nvfp4", torch.bfloat16, rows, inputs)
            matrix = Nvfp4().allocate((256,), [range(rows)], inputs, one.dtype, one.values.device)
            matrix.values[255], matrix.scales[255] = one.values, one.scales
            matrix.extras[0][255] = one.extras[0]
            matrices.append(matrix)
        assert matrices[0].values[:255].numel() > 2**31
        x = Activations(torch.randn(tokens, 4608).bfloat16())
        ids, weights = torch.full((tokens, 1), 255, dtype=torch.int32), torch.ones(tokens, 1)
        arguments = (x, ids, weights, *matrices, "silu")
        assert_close(fused.run_experts(*arguments), reference.run_experts(*arguments), 0.015)
