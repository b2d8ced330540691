import torch

from framework.arithmetic import cdiv
from framework.quant.scaled import Fp8, Fp8Block, Int8
from framework.quant.unquantized import Unquantized
from framework.weights.source import Stored

FORMATS = {"plain": Unquantized(), "int8": Int8(), "fp8": Fp8(), "fp8_group": Fp8Block()}
# A few roundings to the type, as a share of the result's norm.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
# One quantisation: int8 has steps of 1/127 of a row's largest value, FP8 has three mantissa bits.
CODE_ERRORS = {"plain": 0.0, "int8": 0.015, "fp8": 0.04, "fp8_group": 0.04}


def assert_close(found, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many right ones. NaN never passes."""
    assert found.shape == expected.shape
    found, expected = (x.double().reshape(len(x), -1) for x in (found, expected))
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    assert (errors <= tolerance).all(), f"row {errors.argmax()} is off by {errors.max():.2e}"


def assert_no_worse(found, rival, exact, rounding):
    """For quantised results, whose own error depends on each row's outliers."""
    errors = [(x.double() - exact.double()).norm(dim=1) for x in (found, rival)]
    assert (errors[0] <= 1.25 * errors[1] + rounding * exact.double().norm(dim=1)).all()


def random_matrix(encoding, dtype, parts, inputs, experts=()):
    """Weights in the given format, with scales that differ by row, block and expert."""
    form, device = FORMATS[encoding], torch.get_default_device()
    matrix = form.allocate(experts, [range(rows) for rows in parts], inputs, dtype, device)
    for target in [matrix.expert(e) for e in range(*experts)] if experts else [matrix]:
        row = 0
        for rows in parts:
            by_block = (0.5 + torch.rand(cdiv(inputs, 128))).repeat_interleave(128)[:inputs]
            values = torch.randn(rows, inputs) * (0.5 + torch.rand(rows, 1)) * by_block
            form.write(target, row, Stored(values * inputs**-0.5, range(rows), range(inputs)))
            row += rows
    return matrix


def assert_errs_no_more(found, usual, factor):
    """Of absolute errors: the median, and the tail. A flipped expert moves a few tokens far in
    any engine, so our worst twentieth is held against the reference's worst hundredth."""
    found, usual = found.abs(), usual.abs()
    assert found.median() < factor * usual.median()
    assert found.quantile(0.95) < 1.5 * usual.quantile(0.99)
