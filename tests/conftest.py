import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """checkpoints("llama") is the folder of that tiny random checkpoint, written once."""
    from tests.support.checkpoints import write_checkpoint

    root = tmp_path_factory.mktemp("checkpoints")

    def folder(family):
        return (
            root / family if (root / family).exists() else write_checkpoint(family, root / family)
        )

    return folder
