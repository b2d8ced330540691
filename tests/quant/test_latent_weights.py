"""F31: every way through MLA applies the scales of a quantised kv_b_proj."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from tests.quant.libraries import by_compressed_tensors
from tests.quant.support import start
from tests.support.engine import assert_same_as, random_prompts, reference_model

LATENT_UP = "model.layers.1.self_attn.kv_b_proj"


@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_f31_chunked_and_cached_prompts_match_the_whole(checkpoints, tmp_path, scheme, where):
    # With no other layer quantised, no activation is rounded and the comparison can be exact.
    others = [r"re:(?!.*kv_b_proj)"]
    pair = by_compressed_tensors(checkpoints("deepseek_v3"), tmp_path, scheme, others)
    assert load_file(pair.quantized / "model.safetensors")[f"{LATENT_UP}.weight"].itemsize == 1
    limits = ("scheduler.max_batch_tokens=48", "scheduler.max_running=1", "cache.page_size=16")
    engine = start(pair.quantized, f"device={where}", "dtype=float32", *limits)
    prompts = random_prompts(45)
    [whole] = engine.complete(prompts, 4)

    engine.restart(replace(engine.plan.scheduler, max_batch_tokens=16))
    [chunked] = engine.complete(prompts, 4)

    engine.restart()
    engine.complete([prompts[0][:35]], 1)
    [extended] = engine.complete(prompts, 4)
    assert extended.first("cached_tokens") == 32

    assert_same_as(reference_model(pair.dequantized), prompts * 3, [whole, chunked, extended])
    found = [[entry.logprob for entry in each.logprobs] for each in (whole, chunked, extended)]
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=1e-3, rtol=0)
