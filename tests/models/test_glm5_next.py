"""What GLM-5.3-Flash needs beyond its row in the tests of every family."""

import pytest
import torch

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner.planning import check
from tests.parallel.test_shards import rank_model
from tests.quant.support import assert_runs_as, edited, expected_logprobs, logprobs, start
from tests.support.engine import plan_for, reference_model
from tests.support.kernels_of import SomeKernels, checked_at_start_up, launched_in_graphs

SMALL = "model.config_overrides={num_hidden_layers:4,n_routed_experts:16}"


def planned(overrides):
    return check(compose(f"model=glm5_3_flash hardware=h200 {overrides}".split()))


@pytest.fixture(scope="module")
def path(checkpoints):
    return checkpoints("glm5_next")


def test_the_choice_decides_the_answers_of_the_small_model(path):
    """Or its agreement with transformers would say nothing about it."""
    expected = expected_logprobs(reference_model(path))
    gaps = (logprobs(start(path, "model.config_overrides.index_topk=64")) - expected).abs()
    assert gaps[:15].max() < 1e-3 and gaps[15:].median() > 0.02


def test_the_prediction_layer_is_skipped(path, tmp_path):
    with edited(path, tmp_path) as tensors:
        tensors["model.language_model.layers.2.eh_proj.weight"] = torch.ones(3, 3)
    assert_runs_as(start(tmp_path), path)


def test_modules_that_are_listed_without_the_wrapper_stay_unquantised(path, tmp_path):
    kept = "model.layers.0.self_attn.o_proj"
    settings = {"quant_method": "fp8", "modules_to_not_convert": [kept]}
    with edited(path, tmp_path, quantization_config=settings) as tensors:
        assert "model.language_model.layers.0.self_attn.o_proj.weight" in tensors
    quantization = plan_for(tmp_path).quantization
    assert quantization.format_named(kept).name == "none"
    assert quantization.format_named(kept.replace("0", "1")).name == "fp8"


def test_a_rank_of_the_published_model_has_the_planned_bytes():
    assessment = planned("tp=8")
    assert rank_model(assessment.plan, 7, "meta").nbytes == assessment.memory.weight_bytes


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("attention=flashinfer", "does not implement sparse attention over groups"),
        ("moe=flashinfer_cutlass", "does not implement the clamped SiLU"),
        ("cache.dtype=fp8", "cache.dtype=fp8 is not implemented for this model's PooledAttention"),
        ("deterministic=true", "deterministic=true is not implemented"),
        ("lora=triton", "lora=triton is not implemented"),
        ("speculative=mtp", "4 residual streams; use speculative=ngram"),
        ("cache.page_size=2", "less than an entry"),
        ("model.images=true", "no vision tower that Partita runs"),
        ("model.config_overrides.index_kpool=3", "index_kpool=3; it must be 2, 4, 8 or 16"),
        ("model.config_overrides.index_topk_freq=2", "index_topk_freq=2; it must be 1"),
        ("model.config_overrides.indexer_types=[full,full,full,shared]", "a list of full"),
        ("model.config_overrides.qk_rope_head_dim=64", "qk_rope_head_dim=64; it must be 0"),
        ("model.config_overrides.linear_attn_config.gate_lower_bound=null", "must be negative"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(f"{SMALL} {override}")


def test_no_step_reads_the_device_or_is_left_out_of_graphs():
    launched = launched_in_graphs(planned(f"{SMALL} model.weights=random").plan)
    assert {"_scan_channels", "_attend_compressed", "_shortlist"} < launched


class OwnOps(SomeKernels):
    OWN = ("kda", "compressed_attention")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_start_up_check_covers_every_kernel(interpreter, path, tmp_path):
    names = checked_at_start_up(path, tmp_path, OwnOps)
    assert {"kda.fused.scan", "kda.fused.sigmoid_gated_norm"} <= names
    pooled = ("attention.attend_groups", "fused.compress", "fused.copy_and_store")
    assert {f"compressed_attention.{name}" for name in pooled} <= names
