"""What DeepSeek V3.2 and GLM-5 need beyond their rows in the tests of every family."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, DynamicCache

from framework.architecture import Shard
from framework.config.compose import compose
from framework.errors import ConfigError, PartitaError
from framework.planner.planning import check
from tests.features.drafts import Mtp
from tests.parallel.test_shards import rank_model
from tests.quant.support import (
    PROMPT,
    assert_fp8_cache_rounds,
    assert_indexer_takes_its_own_format,
    expected_logprobs,
    logprobs,
    start,
)
from tests.quant.test_fp8_cache import rounded
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import plan_for, planned, reference_model
from tests.support.kernels_of import SomeKernels, checked_at_start_up, launched_in_graphs

FAMILIES = ("deepseek_v32", "glm_moe_dsa")
INDEXER = "model.layers.0.self_attn.indexer"


@pytest.mark.parametrize("family", [*FAMILIES, "hy_v4"])
def test_the_choice_decides_the_answers_of_the_small_models(checkpoints, family):
    """Or their agreement with transformers would say nothing about it."""
    path = checkpoints(family)
    expected = expected_logprobs(reference_model(path))
    torch.testing.assert_close(logprobs(start(path)), expected, atol=1e-3, rtol=0)
    gaps = (logprobs(start(path, "model.config_overrides.index_topk=64")) - expected).abs()
    assert gaps[:12].max() < 1e-3 and gaps[12:].median() > 0.1


class RoundingCache(DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(rounded(keys), rounded(values), *arguments, **options)

    def update_compressed_states(self, keys, *arguments, **options):
        return super().update_compressed_states(rounded(keys), *arguments, **options)


def test_an_fp8_cache_rounds_the_latents_and_the_index_keys(checkpoints):
    assert_fp8_cache_rounds(checkpoints("glm_moe_dsa"), RoundingCache, INDEXER)


def test_an_indexer_may_have_another_format_than_its_attention(checkpoints):
    assert_indexer_takes_its_own_format(checkpoints("deepseek_v32"), INDEXER, "indexer")


def test_a_quantised_prediction_layer_drafts(checkpoints, tmp_path):
    path, prompts = checkpoints("deepseek_v32"), [PROMPT[:30]]
    Mtp(reference_model(path)).save(path, tmp_path)
    plain = start(tmp_path, "quant=w8a8_int8")
    drafting = start(tmp_path, "quant=w8a8_int8", "speculative=mtp", "speculative.adaptive=false")
    assert drafting.complete(prompts, 6)[0].tokens == plain.complete(prompts, 6)[0].tokens
    assert drafting.scheduler.stats().drafted_tokens > 0


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    changes = {"num_hidden_layers": 1, "index_topk": 8}
    return write_checkpoint("deepseek_v32", tmp_path_factory.mktemp("model"), **changes)


class IndexerOps(SomeKernels):
    OWN = ("indexer",)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_start_up_check_covers_every_kernel(interpreter, one_layer, tmp_path):
    names = checked_at_start_up(one_layer, tmp_path, IndexerOps)
    ours = ("indexer.fused.norm_rope_and_store", "indexer.fused.choose", "indexer.fused.slots_of")
    assert {*ours, "attention.sparse.attend_latent"} <= names


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_check_catches_a_choice_that_fails_only_beyond_its_own_steps(
    interpreter, one_layer, tmp_path, monkeypatch
):
    from partita_kernels.indexer import fused, reference

    def short_sighted(*arguments, **options):
        *inputs, lookup = arguments
        near = lookup._replace(positions=lookup.positions.clamp_max(50))
        return reference.choose(*inputs, near, **options)

    monkeypatch.setattr(fused, "choose", short_sighted)
    with pytest.raises(PartitaError, match=r"disagree.*choose by"):
        checked_at_start_up(one_layer, tmp_path, IndexerOps, triton=())


class Allocations(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.bytes += result.nbytes if "empty" in function.__name__ else 0
        return result


def test_the_indexers_workspace_is_planned_and_no_context_changes_it():
    from partita_kernels.indexer import fused
    from partita_kernels.indexer.reference import Lookup
    from partita_kernels.launch import survey

    def taken(tokens, context):
        with torch.device("meta"):
            rows, table = (torch.empty(n, dtype=torch.int32) for n in (tokens, (9, context // 64)))
            queries, cache = torch.empty(tokens, 64, 128), torch.empty(9, 1, 64, 128)
            inputs = queries, torch.empty(tokens, 1, 64), torch.empty(tokens, 2, 32), cache
        lookup = Lookup(rows, rows, table, 64)
        with survey(), Allocations() as allocations:
            fused.slots_of(fused.choose(*inputs, lookup, top_k=2048, interleaved=False), lookup)
        return allocations.bytes

    sparse, dense = (
        planned(f"model={name} hardware=h200 tp=8") for name in ("deepseek_v3_2", "deepseek_v3")
    )
    ours, theirs = (
        each.source.architecture.attentions[0].cost(Shard(0, 8), 2**20) for each in (sparse, dense)
    )
    for tokens in (128, 8192):
        counted = 2 * tokens * (ours.workspace - theirs.workspace - 64 * 128) + ours.scratch_bytes
        assert taken(tokens, 4096) == taken(tokens, 2**20) == counted
    # Only dense attention expands its latents.
    common = dense.memory.workspace_bytes - theirs.scratch_bytes
    assert sparse.memory.workspace_bytes >= common + ours.scratch_bytes


@pytest.mark.parametrize("deterministic", ["false", "true"])
def test_no_step_reads_the_device_or_is_left_out_of_graphs(deterministic):
    small = "{num_hidden_layers:2,index_topk_pattern:FS,num_attention_heads:8}"
    overrides = f"model=glm5_3 model.config_overrides={small} deterministic={deterministic}"
    plan = planned(f"{overrides} hardware=h100 model.weights=random").plan
    names = launched_in_graphs(plan)
    assert {"_shortlist", "_merge_shortlists", "_chosen_slots"} < names
    assert names & {"pipelined_latent", "tiled_flash"}  # the first on a real Hopper GPU
    assert ("_merge" in names) == (deterministic == "false")


@pytest.mark.parametrize(
    ("recipe", "layers", "indexers"), [("deepseek_v3_2", 61, 61), ("glm5_2", 78, 21)]
)
def test_a_rank_of_the_published_model_has_the_planned_bytes(recipe, layers, indexers):
    assessment = planned(f"recipe={recipe}_h200x8 attention=torch moe=torch")
    assert rank_model(assessment.plan, 7, "meta").nbytes == assessment.memory.weight_bytes
    needed = 2 * (layers * 576 + indexers * 128)
    assert needed <= assessment.memory.token_bytes < 1.02 * needed


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
        {"index_topk_pattern": "FSSFFS" * 13},
        {"index_topk_pattern": "F" * 78, "indexer_types": ["full", "shared"] * 39},
    ],
)
def test_the_layers_that_share_are_transformers_and_stay_in_one_stage(keys):
    overrides = [f"model.config_overrides.{key}={json.dumps(value)}" for key, value in keys.items()]
    assessment = check(compose(["recipe=glm5_3_h200x8", "tp=1", "pp=8", *overrides]))
    theirs = AutoConfig.for_model(**assessment.plan.checkpoint.config).indexer_types
    model = assessment.source.architecture
    assert ["full" if each.indexer else "shared" for each in model.attentions] == theirs
    assert all(model.stage(index, 8).attentions[0].indexer for index in range(8))
    assert model.draft.attention.indexer


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("attention=flashinfer", "flashinfer does not implement sparse attention"),
        ("pp=22", "share no indexer; pp can be 1 to 21"),
        ("model.config_overrides.index_skip_topk_offset=0", "first layer has its own indexer"),
        ("model.config_overrides.index_topk_pattern=FS", "index_topk_pattern=.* for 78 layers"),
        ("model.config_overrides.indexer_rope_interleave=false", "indexer_rope_interleave=False"),
        ("model.config_overrides.index_head_dim=32", "at least qk_rope_head_dim"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(f"model=glm5_2 hardware=h200 {override}")


@pytest.mark.parametrize(
    ("outer", "inner", "name"),
    [("deepseek_v41", "deepseek_v41_text", "DeepSeek V4.1"), ("kimi_k3", "kimi_linear", "Kimi K3")],
)
def test_models_without_a_reference_are_refused_by_name(tmp_path, outer, inner, name):
    config = {"model_type": outer, "text_config": {"model_type": inner}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=f"{name} .* no independent reference"):
        plan_for(tmp_path)
