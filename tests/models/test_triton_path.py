"""Whole models on the Triton kernels: interpreted here, and under graphs with `-m gpu`."""

import pytest
import torch
from msgspec.structs import replace

from framework.factory.model import build_runner
from framework.parallel.group import Group
from framework.planner.plan import Backend
from framework.protocol import LogprobsRequest, Sampling, Submit
from framework.scheduler.step import Admission, Step
from framework.weights.loader import load, open_source
from tests.quant.support import expected_logprobs, logprobs, start
from tests.support.checkpoints import FAMILIES, HYBRIDS
from tests.support.engine import (
    LocalEngine,
    assert_same_as,
    plan_for,
    random_prompts,
    reference_logprobs,
    reference_model,
)
from tests.support.tensors import assert_errs_no_more

SMALL_STEPS = ("scheduler.max_batch_tokens=96", "scheduler.max_running=16")
FEW_SHAPES = ("scheduler.max_batch_tokens=32", "scheduler.max_running=2")
INTERPRETED = ("qwen3", "deepseek_v3", "qwen3_next", "nemotron_h")
THOROUGH = ["llama", "qwen2", "granitemoe", "deepseek_v3", "gemma2", "glm4_moe", *HYBRIDS]
IN_BFLOAT16 = [
    *THOROUGH,
    *("qwen3", "qwen3_moe", "qwen2_moe", "deepseek_v2", "mistral", "mixtral"),
    *("gemma4_moe", "gpt_oss"),
]


def on_gpu(path, *overrides):
    engine = LocalEngine(plan_for(path, "device=cuda", *SMALL_STEPS, *overrides))
    assert len(engine.runner.graphs) > 0
    return engine


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "family",
    [f if f in INTERPRETED else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES],
)
def test_interpreted_with_padding(interpreter, checkpoints, family):
    plan = replace(
        plan_for(checkpoints(family), "scheduler.max_batch_tokens=24", "scheduler.max_running=4"),
        ops=Backend("triton", "partita_kernels.ops.TritonOps"),
        attention=Backend("triton", "partita_kernels.attention.paged"),
        moe=Backend("triton", "partita_kernels.moe.fused"),
        sampler=Backend("triton", "partita_kernels.sampling.fused"),
    )
    cpu = torch.device("cpu")
    runner = build_runner(plan, cpu, Group(), padded=True)
    load(runner.model.parts, open_source(plan, runner.model.architecture, cpu), cpu, quiet=True)
    runner.pool.allocate(plan.cache.pool_pages(plan.cache.pool_tokens))
    prompts = random_prompts(3, 26)
    results = LocalEngine(plan, runner).complete(prompts, 2)
    assert_same_as(reference_model(checkpoints(family)), prompts, results)


def shared_prefix_prompts():
    prefix, *tails = random_prompts(330, 1, 9, 70, seed=5)
    return [prefix + tail for tail in tails] + random_prompts(1, 130)


@pytest.mark.gpu
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in THOROUGH])
def test_float32_is_exact_with_few_shapes(checkpoints, family):
    """Batched, chunked and cached, over several windows, with few kernels to compile."""
    engine = on_gpu(checkpoints(family), "dtype=float32", *FEW_SHAPES)
    prefix, *tails = random_prompts(204, 1, 9, seed=5)
    for prompts in ([prefix + tails[0], tails[1]], [prefix + tails[1]]):
        results = engine.complete(prompts, 8)
        assert_same_as(reference_model(checkpoints(family)), prompts, results)
    assert results[0].first("cached_tokens") == 192


@pytest.mark.gpu
@pytest.mark.parametrize("family", THOROUGH)
def test_float32_is_exact_batched_chunked_cached_and_preempted(checkpoints, family):
    engine, reference = (
        on_gpu(checkpoints(family), "dtype=float32"),
        reference_model(checkpoints(family)),
    )
    prompts = shared_prefix_prompts()
    results = engine.complete(prompts, 12)
    assert results[1].first("cached_tokens") == 320
    assert_same_as(reference, prompts, results)
    plain = engine.run(*({"prompt": prompt, "max_tokens": 12} for prompt in prompts))
    assert [r.tokens for r in plain] == [r.tokens for r in results]  # the sampler's graphs

    engine.restart_with_room(2, 128)
    prompts = random_prompts(60, 61)
    results = engine.complete(prompts, 90)
    assert engine.scheduler.stats().preemptions > 0
    assert_same_as(reference, prompts, results)


@pytest.mark.gpu
def test_a_long_step_is_exact_with_its_last_block_apart(checkpoints):
    path, prompts = checkpoints("granitemoe"), random_prompts(1, 600, 500, seed=6)
    engine = on_gpu(path, "dtype=float32", "cache=none", "scheduler.max_batch_tokens=1152")
    plain = engine.run(*({"prompt": prompt, "max_tokens": 3} for prompt in prompts))
    scored = engine.complete(prompts, 3)
    assert_same_as(reference_model(path), prompts, scored)
    assert [result.tokens for result in plain] == [result.tokens for result in scored]


def distances(prompts, results, model):
    """Each generated token's mean gap in its top logprobs."""
    gaps = []
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logprobs(model, prompt + result.tokens[:-1])[len(prompt) - 1 :]
        for row, entry in zip(expected, result.logprobs, strict=True):
            gaps.append((row[entry.top_ids] - torch.tensor(entry.top_logprobs)).abs().mean())
    return torch.stack(gaps)


@pytest.mark.gpu
@pytest.mark.parametrize("family", IN_BFLOAT16)
def test_bfloat16_is_as_near_to_float32_as_transformers_own(checkpoints, family):
    path, prompts = checkpoints(family), shared_prefix_prompts()
    results = on_gpu(path, "dtype=bfloat16").complete(prompts, 20, top=20)
    exact, rounded = reference_model(path), reference_model(path, "cuda", torch.bfloat16)
    gaps = []
    for prompt, result in zip(prompts, results, strict=True):
        tokens = prompt + result.tokens[:-1]
        gap = reference_logprobs(exact, tokens) - reference_logprobs(rounded, tokens)
        gaps.append(gap[len(prompt) - 1 :].abs().mean(-1))
    assert_errs_no_more(distances(prompts, results, exact), torch.cat(gaps), 1.25)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["w8a8_int8", "fp8", "fp8_block"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2", "qwen3_5_moe_text"])
def test_eight_bits_lose_no_more_than_on_the_cpu(checkpoints, family, quant):
    path, prompts = checkpoints(family), shared_prefix_prompts()
    engines = on_gpu(path, f"quant={quant}"), LocalEngine(plan_for(path, f"quant={quant}"))
    gpu, cpu = (
        distances(prompts, e.complete(prompts, 30, top=20), reference_model(path)) for e in engines
    )
    assert_errs_no_more(gpu, cpu, 1.4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["hy_v4", "qwen4_exp"])
def test_streams_in_fp8_lose_no_more_than_on_the_cpu(checkpoints, family):
    """Rounding flips some of the indexers' choices, so only the medians are compared."""
    path, formats = checkpoints(family), ("quant=fp8", "dtype=bfloat16")
    expected = expected_logprobs(reference_model(path))
    engines = on_gpu(path, *formats, *FEW_SHAPES), start(path, *formats)
    gpu, cpu = ((logprobs(engine) - expected).abs().median() for engine in engines)
    assert gpu < 2 * cpu


@pytest.mark.gpu
def test_nothing_compiles_after_start_up(checkpoints, monkeypatch):
    import triton

    path = checkpoints("deepseek_v3")
    engine = on_gpu(path, "quant=w8a8_int8", "scheduler.max_batch_tokens=1152")
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    sampling = Sampling(top_p=0.9, presence_penalty=1.0)
    asked = LogprobsRequest(top=2, prompt_from=1, mode="processed")
    for prompts in (random_prompts(1), random_prompts(650, 3, 450), random_prompts(*range(1, 20))):
        engine.run(*({"prompt": p, "max_tokens": 3} for p in prompts))
        engine.run(
            *(
                {"prompt": p, "max_tokens": 3, "sampling": sampling, "logprobs": asked}
                for p in prompts
            )
        )
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_f26_padding_of_nan_touches_no_real_row(checkpoints, family):
    engine = on_gpu(checkpoints(family), "quant=w8a8_int8", "cache=none")
    runner, rows = engine.runner, list(range(16))
    requests = [Submit(id=0, prompt=p, max_tokens=4) for p in random_prompts(*[3] * 16)]
    admissions = [Admission(row, request, []) for row, request in enumerate(requests)]
    runner.pool.slab.zero_()

    def run(count, start, **changes):
        lists = {"rows": rows[:count], "starts": [start] * count, "counts": [1] * count}
        runner.forward(Step(**lists, samples=[False] * count, **changes))
        return runner.buffers.hidden[:16].clone(), runner.pool.slab[:, 1:].clone()

    _, before = run(16, 0, admissions=admissions, page_grants=[(r, 0, 0, [r + 1]) for r in rows])
    padding_id = min(set(range(300)) - {token for r in requests for token in r.prompt})
    runner.buffers.tables.tokens[runner.buffers.tables.padding_row] = padding_id
    runner.model._embedding.weight.values[padding_id] = torch.nan
    replayed, after = run(11, 1)
    assert replayed[11:].isnan().all() and replayed[:11].isfinite().all()
    assert torch.equal(after[:, 11:], before[:, 11:])

    runner.model._embedding.weight.values[padding_id] = 0
    runner.graphs.clear()
    eager, after_eager = run(11, 1)
    assert torch.equal(replayed[:11], eager[:11]) and torch.equal(after, after_eager)
