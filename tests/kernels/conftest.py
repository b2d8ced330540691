"""Each kernel test runs in Triton's interpreter without a GPU, and compiled under `-m gpu`."""

import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    torch.manual_seed(0)
    with torch.device(request.param):
        yield torch.device(request.param)


@pytest.fixture
def dtype(device):
    """The interpreter's bfloat16 products are wrong, so it takes the other 16-bit type."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16
