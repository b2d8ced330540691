"""`python run.py model=deepseek quant=w8a8_int8 tp=8`, on a small V3-shaped checkpoint."""

import torch

from tests.parallel.serving import generate
from tests.quant.support import expected_logprobs, logprobs, start
from tests.support.engine import random_prompts, reference_model
from tests.support.server import Server

HEADLINE = "model=deepseek", "quant=w8a8_int8"
# The median gap in logprobs. Ranks round their own slices to int8, and in a random model a few
# tokens then change experts.
TOLERANCE = 0.1


def test_eight_processes_agree_with_one(v3):
    prompts = random_prompts(*[64] * 8)
    with Server(*HEADLINE, "tp=8", f"model.path={v3}") as server:
        results = generate(server.ready(), prompts, 1, logprob_start_len=0)
        assert server.complete("Hi", max_tokens=8, ignore_eos=True)["finish_reason"] == "length"
        assert len(server.process.children()) == 8
    eight = torch.tensor([scores[:-1] for _, scores in results])
    alone = start(v3, *HEADLINE)
    one = torch.stack([logprobs(alone, prompt) for prompt in prompts])
    exact = torch.stack([expected_logprobs(reference_model(v3), prompt) for prompt in prompts])
    gap, error, error_alone = (
        (a - b).abs().median() for a, b in ((eight, one), (eight, exact), (one, exact))
    )
    print(f"tp=8 to tp=1 {gap:.3f}; to float32: tp=8 {error:.3f}, tp=1 {error_alone:.3f}")
    assert gap < TOLERANCE
    assert 1e-3 < error < 1.25 * error_alone  # it is int8, and splitting adds no error
