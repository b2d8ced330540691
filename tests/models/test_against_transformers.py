"""In float32 on the CPU, every family gives transformers' greedy tokens and logprobs."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from framework.protocol import LogprobsRequest
from tests.features.drafts import HIDDEN, Eagle3
from tests.parallel.threads import on_every_rank
from tests.support.checkpoints import FAMILIES, LLAMA3_ROPE, YARN, wrapper, write_checkpoint
from tests.support.engine import (
    LocalEngine,
    assert_same_as,
    plan_for,
    random_prompts,
    reference_model,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(
    scope="module", params=[*FAMILIES, SMOLLM2, pytest.param(GRANITE, marks=pytest.mark.slow)]
)
def pair(request, checkpoints):
    path = checkpoints(request.param) if request.param in FAMILIES else request.param
    return LocalEngine(plan_for(path)), reference_model(path)


@pytest.fixture
def engine(pair):
    pair[0].restart()
    return pair[0]


@pytest.fixture
def reference(pair):
    return pair[1]


def test_alone(engine, reference):
    prompts = random_prompts(70)
    assert_same_as(reference, prompts, engine.complete(prompts, 8))


def test_a_prompt_of_several_tiles_and_chunks(engine, reference):
    prompts = random_prompts(300, 530, seed=5)
    assert_same_as(reference, prompts, engine.complete(prompts, 2))


def test_batched(engine, reference):
    prompts = random_prompts(1, 2, 17, 48, seed=1)
    assert_same_as(reference, prompts, engine.complete(prompts, 6))


def test_chunked(engine, reference):
    engine.restart(replace(engine.plan.scheduler, max_batch_tokens=23, max_running=4))
    prompts = random_prompts(5, 70, seed=2)
    assert_same_as(reference, prompts, engine.complete(prompts, 6))


def test_from_the_prefix_cache(engine, reference):
    prefix, first, second = random_prompts(50, 3, 9, seed=3)
    engine.complete([prefix + first], 1)
    prompts = [prefix + second, prefix + first]
    results = engine.complete(prompts, 4)
    assert [result.first("cached_tokens") for result in results] == [48, 48]
    assert_same_as(reference, prompts, results)


def test_after_preemption(engine, reference):
    engine.restart_with_room(2, 32)
    prompts = random_prompts(15, 14, seed=4)
    results = engine.complete(prompts, 20)
    assert engine.scheduler.stats().preemptions > 0
    assert_same_as(reference, prompts, results)


@pytest.mark.parametrize(
    "mode", ["tensor", pytest.param("expert", marks=pytest.mark.slow)], ids=["tp", "ep"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_two_ranks(checkpoints, family, mode):
    path, prompts = checkpoints(family), random_prompts(70, 9, seed=7)
    if mode == "expert" and not plan_for(path).checkpoint.architecture().moe_layers:
        pytest.skip("it has no experts")
    overrides = ("tp=2", f"parallel={mode}", "scheduler.max_batch_tokens=48")
    first, second = on_every_rank(lambda engine: engine.complete(prompts, 3), path, *overrides)
    assert_same_as(reference_model(path), prompts, first)
    assert [result.tokens for result in second] == [result.tokens for result in first]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "eagle3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_change_no_token(checkpoints, tmp_path, family, method):
    path, prompts = checkpoints(family), [prompt * 5 for prompt in random_prompts(11, 6)]
    overrides = [f"speculative={method}", "speculative.adaptive=false"]
    if method == "eagle3":
        if plan_for(path).checkpoint.architecture().streams > 1:
            pytest.skip("the planner refuses it")
        if (hidden := plan_for(path).checkpoint.architecture().hidden) != HIDDEN:
            pytest.skip(f"the draft is not {hidden} wide")
        overrides += Eagle3(reference_model(path)).save(path, tmp_path / "draft")[1:]
    engine = LocalEngine(plan_for(path, *overrides))
    assert_same_as(reference_model(path), prompts, engine.complete(prompts, 50))
    assert engine.scheduler.stats().drafted_tokens > 0


@pytest.mark.parametrize("family", ["gemma2", "granitemoe", "deepseek_v3", "gemma4_moe"])
def test_a_long_step_runs_its_last_block_only_where_it_is_read(checkpoints, family):
    engine = LocalEngine(
        plan_for(checkpoints(family), "cache=none", "scheduler.max_batch_tokens=2048")
    )
    prompts, branches = random_prompts(1, 600, 500, seed=6), engine.runner.model.branches
    last = branches[-1] = Mock(wraps=branches[-1], encoding="plain", keep_plain=False)
    plain = engine.run(*({"prompt": prompt, "max_tokens": 2} for prompt in prompts))
    scored = engine.complete(prompts, 2)
    asked = LogprobsRequest(prompt_from=1)
    whole = engine.run(*({"prompt": p, "max_tokens": 2, "logprobs": asked} for p in prompts))
    assert [call.args[0].tokens for call in last.call_args_list] == [3, 3, 3, 3, 1101, 3]
    assert [result.tokens for result in whole] == [result.tokens for result in scored]
    assert_same_as(reference_model(checkpoints(family)), prompts, scored)
    assert [result.tokens for result in plain] == [result.tokens for result in scored]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"stacked": True, "mlp_only_layers": [0], "norm_topk_prob": False}),
        ("granitemoe", {"stacked": True}),
        ("qwen3_5_moe_text", {"stacked": True, "linear_conv_kernel_dim": 2}),
        ("nemotron_h", {"stacked": True, "moe_latent_size": 64, "use_conv_bias": False}),
        ("mixtral", {"stacked": True}),
        ("deepseek_v4", {"stacked": True, "hc_mult": 3, "o_groups": 1}),
        ("hy_v4", {"stacked": True, "hc_mult": 3, "index_head_dim": 16}),
        (
            "qwen4_exp",
            {"ple_layer_ids": [1, 3], "ngram_size": 4, "ple_conv_kernel_size": 3, "hc_count": 3}
            | {"heads_per_ngram": 2, "output_gate_type": None, "indexer_compress_ratio": 2}
            | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "wrapper": None},
        ),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"rope_interleave": False, "stacked": True}),
        ("qwen2_moe", {"shared_expert_intermediate_size": 192}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        (
            "gemma3_text",
            wrapper("gemma3", {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4),
        ),
        (
            "gemma4_moe",
            wrapper("gemma4", {"num_key_value_heads": 2, "head_dim": 16}, audio_config=None),
        ),
        ("gemma4_small", {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}),
        ("mistral", wrapper("mistral3", {"head_dim": 16}, tie_word_embeddings=False)),
        ("ministral3", wrapper("mistral3", {"head_dim": 16}) | {"tie_word_embeddings": True}),
        ("minimax_m2", {"stacked": True}),
        ("mimo_v2_flash", {"stacked": True, "v_head_dim": 48}),
        ("llama4_text", {"moe_layers": None, "interleave_moe_layer_step": 2, "use_qk_norm": False}),
        (
            "llama4_text",
            wrapper(
                "llama4",
                {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
            )
            | {"rope_parameters": LLAMA3_ROPE | {"high_freq_factor": 1.0}},
        ),
    ],
)
def test_variants(family, changes, tmp_path):
    path = write_checkpoint(family, tmp_path, **changes)
    prompts = random_prompts(40, 7)
    results = LocalEngine(plan_for(path)).complete(prompts, 4)
    assert_same_as(reference_model(path), prompts, results)
