"""With deterministic=true, a request's bits do not depend on what runs beside it."""

import random

import pytest
from msgspec.structs import replace

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner.planning import check
from framework.protocol import LogprobsRequest, Sampling
from tests.features.test_lora import adapted, named  # noqa: F401 (a fixture)
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import LocalEngine, plan_for, random_prompts

# Wide enough that the usual kernels split their sums, with rows of logits that are not aligned.
WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4099}
LIMITS = (
    "device=cuda",
    "dtype=bfloat16",
    "scheduler.max_batch_tokens=640",
    "scheduler.max_running=8",
)


def distinct_replies(engine, repeats, **fields):
    """The probe runs among other requests, in other chunks, and cached or not."""
    rng, replies, hits = random.Random(0), set(), set()
    sampling, asked = Sampling(seed=5, temperature=0.9, top_p=0.95), LogprobsRequest(top=3)
    [prompt] = random_prompts(333)
    probe = {"prompt": prompt, "max_tokens": 8, "sampling": sampling, "logprobs": asked} | fields
    for repeat in range(repeats):
        if repeat % 3 == 0:
            engine.restart(replace(engine.plan.scheduler, max_batch_tokens=rng.randint(70, 640)))
        lengths = [rng.choice([1, 5, 90, 400]) for _ in range(rng.randint(0, 6))]
        others = [
            {"prompt": p, "max_tokens": rng.randint(1, 12)}
            for p in random_prompts(*lengths, seed=repeat + 1)
        ]
        place = rng.randint(0, len(others))
        result = engine.run(*others[:place], probe, *others[place:])[place]
        replies.add(repr((result.tokens, result.logprobs)))
        hits.add(result.first("cached_tokens"))
    assert hits == {0, 320}
    return len(replies)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", "quant=none speculative=ngram"),
        ("qwen3_moe", "quant=fp8_block"),
        ("deepseek_v3", "quant=w8a8_int8"),
        ("glm_moe_dsa", "quant=none"),
        ("qwen3_5_moe_text", "quant=fp8_block speculative=ngram"),
        ("nemotron_h", "quant=none"),
        ("minimax_m3_vl", "quant=none"),
    ],
)
def test_200_repeats_are_bit_identical(tmp_path, family, overrides):
    path = write_checkpoint(family, tmp_path, **WIDE)
    engine = LocalEngine(plan_for(path, *LIMITS, *overrides.split(), "deterministic=true"))
    assert distinct_replies(engine, 200) == 1


def second_turns(engine):
    """A conversation's second reply: computed afresh, in odd chunks, from the snapshot that the
    first reply's decodes left, and after a preemption."""
    prompt, more, rival = random_prompts(45, 5, 90)
    sampling, asked = Sampling(seed=5, temperature=0.9), LogprobsRequest(top=3)
    first = {"prompt": prompt, "max_tokens": 40, "sampling": sampling}
    history = prompt + engine.run(first)[0].tokens + more
    probe = {"prompt": history, "max_tokens": 50, "sampling": sampling, "logprobs": asked}
    results = {"from a snapshot": engine.run(probe)[0]}
    assert results["from a snapshot"].first("cached_tokens") == 80
    for tokens in (640, 13):
        engine.restart(replace(engine.plan.scheduler, max_batch_tokens=tokens))
        results[f"in chunks of {tokens}"] = engine.run(probe)[0]
    engine.restart_with_room(2, 112)
    results["preempted"] = engine.run({"prompt": rival, "max_tokens": 50}, probe)[1]
    assert engine.scheduler.stats().preemptions > 0  # of the later request
    return {way: (result.tokens, result.logprobs) for way, result in results.items()}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_next", "quant=none"),
        ("qwen3_5_text", "model.config_overrides.mamba_ssm_dtype=bfloat16"),
        ("nemotron_h", "quant=fp8"),
    ],
)
def test_a_recurrent_state_has_the_same_bits_however_it_came_about(tmp_path, family, overrides):
    path = write_checkpoint(family, tmp_path, **WIDE)
    plan = plan_for(path, *LIMITS, "cache.page_size=16", overrides, "deterministic=true")
    replies = second_turns(LocalEngine(plan))
    assert [way for way in replies if replies[way] != replies["in chunks of 640"]] == []


@pytest.mark.parametrize("preset", ["qwen3_5_27b", "qwen3_5_35b_a3b", "nemotron3_nano"])
def test_the_recurrent_hybrids_are_planned(preset):
    plan = check(compose([f"model={preset}", "hardware=h200", "deterministic=true"])).plan
    assert plan.deterministic and plan.cache.has_state


@pytest.mark.gpu
def test_with_an_adapter_and_not_without_the_key(checkpoints, adapted):  # noqa: F811
    overrides = (*LIMITS, "lora=triton", *named(adapted("llama")[1]))
    for wanted in (False, True):
        plan = plan_for(checkpoints("llama"), *overrides, f"deterministic={wanted}")
        assert (distinct_replies(LocalEngine(plan), 30, adapter=3) == 1) == wanted


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("hardware=cpu", "needs a CUDA GPU"),
        ("hardware=h100 sampler=torch", "use sampler=triton"),
        ("hardware=h100 quant=nvfp4", "not nvfp4"),
        ("hardware=h100 tp=4", "tp=1 or 2"),
    ],
)
def test_refusals(overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        check(compose(["model=qwen3_0_6b", "deterministic=true", *overrides.split()]))
