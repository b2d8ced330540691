"""NCCL ranks that share one GPU, with graphs on, against transformers."""

import re

import pytest
import torch

from partita import LLM
from tests.support.engine import random_prompts, reference_logprobs, reference_model

pytestmark = pytest.mark.gpu

SMALL = ("cache.pool_tokens=2048", "scheduler.max_batch_tokens=64", "scheduler.max_running=4")


def answers(path, overrides, capfd):
    prompts = random_prompts(3, 100, 20)
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    common = (f"model.path={path}", "device=cuda", "parallel.share_device=true", *SMALL)
    with LLM(*common, *overrides.split()) as llm:
        results = llm.generate(prompts, logprobs=0, **options)
        alone = llm.generate(prompts[0], **options)  # the sampler's graphs, and an idle rank
    assert alone[0].token_ids[0] == results[0].token_ids[0]
    graphs = re.findall(r"(\d+) graphs", capfd.readouterr().err)
    assert len(graphs) == 2 and all(map(int, graphs))
    model = reference_model(path)
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logprobs(model, prompt + result.token_ids[:-1])[len(prompt) - 1 :]
        yield result, expected


@pytest.mark.parametrize(
    "mode",
    [
        "tp=2",
        "tp=2 parallel=expert",
        "tp=2 parallel=expert parallel.dispatcher=low_latency",
        "tp=2 parallel=dp_attention",
        "pp=2",
    ],
)
def test_float32_is_exact(v3, mode, capfd):
    for result, expected in answers(v3, f"dtype=float32 {mode}", capfd):
        assert result.token_ids == expected.argmax(-1).tolist()
        found = torch.tensor([entry.logprob for entry in result.logprobs])
        torch.testing.assert_close(found, expected.amax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["tp=2", "tp=2 parallel=dp_attention"])
def test_int8_in_bfloat16_is_near_float32(v3, mode, capfd):
    """The median, since a flipped expert moves a few logprobs far. A wrong slice gives over 1."""
    gaps = [
        abs(entry.logprob - row[entry.token_id])
        for result, expected in answers(v3, f"quant=w8a8_int8 {mode}", capfd)
        for entry, row in zip(result.logprobs, expected, strict=True)
    ]
    assert torch.stack(gaps).median() < 0.15
