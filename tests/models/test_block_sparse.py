"""What MiniMax M3 needs beyond its rows in the tests of every family."""

import json

import pytest
import torch

from framework.architecture import Shard
from framework.config.compose import compose
from framework.errors import ConfigError, PartitaError
from partita_kernels.block_sparse import reference
from partita_kernels.indexer.reference import Lookup
from tests.models.test_sparse_attention import Allocations, RoundingCache
from tests.parallel.test_shards import rank_model
from tests.parallel.threads import on_every_rank
from tests.quant.support import (
    assert_fp8_cache_rounds,
    assert_indexer_takes_its_own_format,
    assert_runs_as,
    edited,
    expected_logprobs,
    logprobs,
    start,
)
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import assert_same_as, planned, random_prompts, reference_model
from tests.support.kernels_of import SomeKernels, checked_at_start_up, launched_in_graphs

FAMILY = "minimax_m3_vl"
INDEX = "model.layers.0.self_attn.index"
ALL_SPARSE = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}
ALL_SPARSE |= {"mlp_layer_types": ["dense"]}


def test_the_choice_decides_the_answers_of_the_small_model(checkpoints):
    """Or its agreement with transformers would say nothing about it."""
    path = checkpoints(FAMILY)
    expected = expected_logprobs(reference_model(path))
    torch.testing.assert_close(logprobs(start(path)), expected, atol=1e-3, rtol=0)
    gaps = (logprobs(start(path, "model.config_overrides.index_topk_blocks=64")) - expected).abs()
    assert gaps[:18].max() < 1e-3 and gaps[18:].median() > 0.1


@pytest.mark.parametrize("local", [0, 2])
def test_a_model_with_no_dense_attention_and_other_local_blocks(tmp_path, local):
    path = write_checkpoint(FAMILY, tmp_path, **ALL_SPARSE, index_local_blocks=local)
    assert_runs_as(start(path, "scheduler.max_batch_tokens=23", "scheduler.max_running=2"), path)


def test_ranks_that_repeat_a_kv_head_repeat_its_choice(checkpoints):
    path, prompts = checkpoints(FAMILY), random_prompts(70, 9)
    results, *_ = on_every_rank(lambda engine: engine.complete(prompts, 3), path, "tp=4")
    assert_same_as(reference_model(path), prompts, results)


def test_an_fp8_cache_rounds_the_keys_the_values_and_the_index_keys(checkpoints):
    assert_fp8_cache_rounds(checkpoints(FAMILY), RoundingCache, INDEX)


def test_an_indexer_may_have_another_format_than_its_attention(checkpoints):
    assert_indexer_takes_its_own_format(checkpoints(FAMILY), INDEX, "index_q_proj,index_k_proj")


def test_a_checkpoint_in_mxfp8_runs_as_its_dequantised_weights(checkpoints, tmp_path):
    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    with (
        edited(checkpoints(FAMILY), tmp_path / "packed", quantization_config=settings) as packed,
        edited(checkpoints(FAMILY), tmp_path / "plain") as plain,
    ):
        for name, weight in list(plain.items()):
            if "language_model.model.layers" in name and weight.ndim == 2 and ".gate." not in name:
                groups = weight.unflatten(1, (-1, 32))
                powers = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
                codes = (groups / 2**powers).to(torch.float8_e4m3fn)
                packed[name], plain[name] = codes.flatten(1), (codes.float() * 2**powers).flatten(1)
                packed[f"{name}_scale_inv"] = (powers[..., 0] + 127).to(torch.uint8)
    assert f"language_model.{INDEX}_k_proj.weight_scale_inv" in packed
    assert_runs_as(start(tmp_path / "packed"), tmp_path / "plain")


class BlockSparseOps(SomeKernels):
    OWN = ("block_sparse", "rope")


@pytest.fixture
def checked(interpreter, tmp_path, monkeypatch):
    from partita_kernels.block_sparse import choice

    monkeypatch.setattr(choice, "SPLITS_OF_FEW", 2)
    path = write_checkpoint(FAMILY, tmp_path / "model", **ALL_SPARSE, index_topk_blocks=2)
    return lambda: checked_at_start_up(path, tmp_path, BlockSparseOps, triton=())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_start_up_check_covers_every_kernel(checked):
    ours = ("block_sparse.choice.choose", "block_sparse.attention.attend")
    assert {*ours, "rope.fused.rope_and_store"} <= checked()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_check_catches_kernels_that_fail_only_beyond_its_own_steps(checked, monkeypatch):
    from partita_kernels.block_sparse import fused

    def choose(queries, cache, lookup, budget):
        return reference.choose(-queries, cache, lookup, budget)

    def attend(queries, keys, values, chosen, lookup, **options):
        first = chosen.minimum(torch.arange(chosen.shape[2]))
        return reference.attend(queries, keys, values, first, lookup, **options)

    monkeypatch.setattr(fused, "choose", choose)
    monkeypatch.setattr(fused, "attend", attend)
    with pytest.raises(PartitaError, match=r"disagree.*choose by.*attend by"):
        checked()


def test_the_workspace_is_planned_and_no_context_changes_it():
    from partita_kernels.block_sparse import fused
    from partita_kernels.launch import survey

    def taken(tokens, context):
        with torch.device("meta"):
            rows, table = (torch.empty(n, dtype=torch.int32) for n in (tokens, (9, context // 64)))
            index, cache = torch.empty(9, 1, 64, 128), torch.empty(9, 2, 64, 128)
            asking, queries = torch.empty(tokens, 2, 128), torch.empty(tokens, 32, 128)
        lookup = Lookup(rows, rows, table, 64)
        with survey(), Allocations() as allocations:
            chosen = fused.choose(asking, index, lookup, reference.Budget(128, 16, 1))
            result = fused.attend(queries, cache, cache, chosen, lookup, block=128, scale=0.1)
        return allocations.bytes - result.nbytes

    layers = planned("recipe=minimax_m3_h200x8").source.architecture.attentions
    dense, sparse = (layers[index].cost(Shard(0, 2), 2**20) for index in (0, 3))
    for tokens in (32, 64, 8192):
        counted = 2 * tokens * (sparse.workspace - dense.workspace - 5 * 128) + sparse.scratch_bytes
        assert taken(tokens, 4096) == taken(tokens, 2**20) <= counted
    assert counted == taken(8192, 4096) + sparse.scratch_bytes


@pytest.mark.parametrize("deterministic", ["false", "true"])
def test_no_step_reads_the_device_or_is_left_out_of_graphs(request, deterministic):
    from partita_kernels.launch import set_batch_invariance

    request.addfinalizer(lambda: set_batch_invariance(False))
    set_batch_invariance(deterministic == "true")
    small = "model.config_overrides={num_hidden_layers:4,num_local_experts:8} model.weights=random"
    plan = planned(f"model=minimax_m3 {small} hardware=h100 deterministic={deterministic}").plan
    names = launched_in_graphs(plan)
    assert {"_score_blocks", "_merge_blocks", "_attend_blocks"} < names
    assert ("_join_parts" in names) == (deterministic == "false")


@pytest.mark.parametrize("recipe", ["h200x8", pytest.param("h100x8", marks=pytest.mark.slow)])
def test_a_rank_of_the_published_model_has_the_planned_bytes(recipe):
    assessment = planned(f"recipe=minimax_m3_{recipe} attention=torch moe=torch")
    assert rank_model(assessment.plan, 7, "meta").nbytes == assessment.memory.weight_bytes
    assert assessment.memory.token_bytes == 2 * 128 * (2 * 60 + 57)


@pytest.mark.slow
def test_nvidias_mix_of_nvfp4_and_mxfp8_has_the_planned_bytes(tmp_path):
    """Its config names each of 22,000 matrices."""
    values = dict(compose(["model=minimax_m3"]).model.preset.config)
    model = planned("recipe=minimax_m3_h200x8").source.architecture
    layers = {
        f"language_model.{weight.name}": {"quant_algo": "NVFP4", "group_size": 16}
        if ".experts." in weight.name
        else {"quant_algo": "MXFP8"}
        for weight in model.weights()
        if getattr(weight, "quantizable", False)
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = {"model_type": values.pop("model_type"), "text_config": values}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    assessment = planned(f"model.path={tmp_path} model.weights=random hardware=h100 tp=8")
    format_of, moe = assessment.plan.quantization.format_of, model.moe_layers[0]
    matrices = moe.expert(9).down, moe.shared.down, model.attentions[3].index_projections[1]
    assert [format_of(each).name for each in matrices] == ["nvfp4", "mxfp8", "mxfp8"]
    assert rank_model(assessment.plan, 7, "meta").nbytes == assessment.memory.weight_bytes


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("attention=flashinfer", "flashinfer does not implement sparse attention"),
        ("speculative=mtp", "prediction layer"),
        ("~rotary_dim=32", "rotary_dim=32; it must be 64"),
        ("~swiglu_limit=5.0", "swiglu_limit=5.0"),
        ("~use_gemma_norm=false", "use_gemma_norm=False"),
        ("~num_key_value_heads=8", "one for each KV head"),
        ("~sparse_attention_config=null", "sparse_attention_freq, or layer_types"),
        ("~sparse_attention_config.sparse_init_block=1", "sparse_init_block=1"),
        ("~sparse_attention_config.sparse_score_type=lse", "sparse_score_type='lse'"),
        ("~sparse_attention_config.sparse_local_block=17", "from 0 to the 16 blocks"),
        ("~sparse_attention_config.sparse_index_dim=32", "at least the 64 channels"),
        (f"~sparse_attention_config.sparse_disable_index_value=[0{',0' * 59}]", "1 for every"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(f"recipe=minimax_m3_h200x8 {override.replace('~', 'model.config_overrides.')}")
