import pytest
import torch


@pytest.fixture
def on_gpu():
    torch.manual_seed(0)
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        yield
