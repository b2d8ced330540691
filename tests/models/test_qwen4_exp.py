"""What Qwen3.8-Flash-Next needs beyond its row in the tests of every family."""

import pytest
import torch

from framework.config.compose import compose
from framework.errors import CheckpointError, ConfigError
from framework.planner.planning import check
from tests.parallel.test_shards import rank_model
from tests.parallel.threads import on_every_rank
from tests.quant.support import PROMPT, assert_runs_as, edited, expected_logprobs, logprobs, start
from tests.support.engine import assert_same_as, random_prompts, reference_model
from tests.support.kernels_of import SomeKernels, checked_at_start_up, launched_in_graphs

SMALL = "model.config_overrides={num_hidden_layers:4,num_experts:16}"
EMBEDDING = "model.language_model.layers.0.ple.ple_embedding"


def planned(overrides):
    return check(compose(f"model=qwen3_8_flash_next hardware=h200 {overrides}".split()))


@pytest.fixture(scope="module")
def path(checkpoints):
    return checkpoints("qwen4_exp")


def test_the_choice_decides_the_answers_of_the_small_model(path):
    wide = start(path, "model.config_overrides.indexer_budget=64")
    gaps = (logprobs(wide) - logprobs(start(path))).abs()
    assert gaps[:15].max() < 1e-3 and gaps[15:].median() > 0.02


def test_ngrams_begin_anew_after_the_decoders_own_eos(path, tmp_path):
    with edited(path, tmp_path, eos_token_id=[PROMPT[3], 1]):
        prompt = [1, *PROMPT[:9], 1, *PROMPT[9:12], 1, 1, *PROMPT[12:20], 1, 7, 1, 8, 9, 10]
    expected = expected_logprobs(reference_model(path), prompt)
    torch.testing.assert_close(logprobs(start(tmp_path), prompt), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def fp8_table(path, tmp_path_factory):
    """As the FP8 checkpoint has its table, with one scale; and the same values unquantised."""
    plain, stored = (tmp_path_factory.mktemp(name) for name in ("plain", "stored"))
    codes = {f"{EMBEDDING}.ngram_embedding.weight_scale": torch.tensor([0.375]).bfloat16()}
    with edited(path, plain) as tensors:
        for name in (name for name in tensors if ".shard_" in name):
            codes[name] = tensors[name].to(torch.float8_e4m3fn)
            tensors[name] = codes[name].float() * 0.375
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    settings["modules_to_not_convert"] = ["linear_attn", "self_attn", "mlp"]
    with edited(plain, stored, quantization_config=settings) as tensors:
        tensors |= codes | {"mtp.fc_hidden.weight": torch.ones(3, 3)}
    return stored, plain


@pytest.mark.parametrize(
    ("override", "held"),
    [
        ("quant=auto", torch.float8_e4m3fn),
        ("quant=none", torch.float32),
        ("quant.modules.none=[ngram_embedding]", torch.float32),
    ],
)
def test_an_fp8_table_keeps_its_values(fp8_table, override, held):
    engine = start(fp8_table[0], override)
    assert engine.runner.model.branches[0].parts[0].weight.values.dtype == held
    assert_runs_as(engine, fp8_table[1])


def test_two_ranks_split_an_fp8_table(fp8_table):
    prompts = random_prompts(30)
    results, _ = on_every_rank(lambda engine: engine.complete(prompts, 2), fp8_table[0], "tp=2")
    assert_same_as(reference_model(fp8_table[1]), prompts, results)


def test_a_quantised_model_rounds_its_table(path):
    only_it = start(path, "quant.modules.w8a8_int8=[ngram_embedding]")
    assert 1e-3 < (logprobs(only_it) - logprobs(start(path))).abs().median() < 0.1


def test_a_table_of_other_primes_is_refused(path, tmp_path):
    with edited(path, tmp_path) as tensors:
        tensors[f"{EMBEDDING}.ngram_heads_vocab_sizes"][2] += 2
    with pytest.raises(CheckpointError, match=r"vocab_sizes is not what config\.json implies"):
        start(tmp_path)


@pytest.mark.parametrize(("quant", "row_bytes"), [("none", 320), ("fp8", 164)])
def test_a_rank_of_the_published_model_has_the_planned_bytes(quant, row_bytes):
    assessment = planned(f"tp=8 quant={quant}")
    model = rank_model(assessment.plan, 0, "meta")
    assert model.nbytes == assessment.memory.weight_bytes
    assert model.branches[2].parts[0].nbytes == 128 * 312_502 * row_bytes
    assert model.architecture.blocks[2].branch.sizes[::15] == (20_000_003, 20_000_171)
    assert not any("does not read" in note for note in assessment.plan.notes)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("attention=flashinfer", "does not implement sparse attention over groups"),
        ("cache.dtype=fp8", "cache.dtype=fp8 is not implemented"),
        ("deterministic=true", "deterministic=true is not implemented"),
        ("lora=triton", "lora=triton is not implemented"),
        ("speculative=mtp", "4 residual streams; use speculative=ngram"),
        ("cache.page_size=2", "less than an entry"),
        ("model.images=true", "no vision tower that Partita runs"),
        ("pp=4", "reads token ids count as one; pp can be 1 to 3"),
        ("model.config_overrides.indexer_compress_ratio=3", "it must be 2, 4, 8 or 16"),
        ("model.config_overrides.indexer_head_dim=32", "at least the 64 rotated channels"),
        ("model.config_overrides.output_gate_type=gelu", "one of silu, sigmoid"),
        ("model.config_overrides.ple_layer_ids=[0]", "a list of layers from 1 to 4"),
        ("model.config_overrides.ngram_size=6", "ngram_size=6; it must be from 2 to 15"),
        ("model.config_overrides.ple_embed_dim=100", "a multiple of the 16 heads"),
        ("model.config_overrides.split_ngram_parts=7", "divisor of the table's 320001536 rows"),
        ("model.config_overrides.eos_token_id=null", "n-grams begin anew after it"),
    ],
)
def test_refusals(override, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(f"{SMALL} {override}")


def test_no_step_reads_the_device_or_is_left_out_of_graphs():
    launched = launched_in_graphs(planned(f"{SMALL} quant=fp8 model.weights=random").plan)
    assert {"_look_up_ngrams", "_mix_streams", "_average", "_attend_blocks"} < launched


class OwnOps(SomeKernels):
    OWN = ("ngram_table", "streams", "compressed_attention", "block_sparse", "rope")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_start_up_check_covers_every_kernel(interpreter, fp8_table, tmp_path):
    names = checked_at_start_up(fp8_table[0], tmp_path, OwnOps)
    assert {"ngram_table.fused.look_up", "ngram_table.fused.gate", "streams.fused.write"} < names
    assert {f"streams.low_rank.{name}" for name in ("norm_streams", "activate", "mix")} < names
    assert {"compressed_attention.fused.average", "block_sparse.attention.attend_groups"} < names
