import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner.planning import check

LLAMA = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


@pytest.fixture
def folder(tmp_path):
    """Writes a small Llama's config, and tensors of the given dtypes. Returns the override."""

    def folder(tensors=None, **changes):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
        if tensors:
            arrays = {name: np.zeros(4, dtype) for name, dtype in tensors.items()}
            save_file(arrays, tmp_path / "model.safetensors")
        return f"model.path={tmp_path}"

    return folder


@pytest.fixture
def assessed():
    return lambda overrides: check(compose(overrides.split()))


@pytest.fixture
def refused(assessed):
    def refused(overrides):
        with pytest.raises(ConfigError) as caught:
            assessed(overrides)
        return caught.value

    return refused
