import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def v3(tmp_path_factory):
    """DeepSeek-V3's shape, with heads for eight ranks and a vocabulary that none divides."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 323}
    return write_checkpoint("deepseek_v3", tmp_path_factory.mktemp("v3"), **sizes)
