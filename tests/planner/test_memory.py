import json
from contextlib import suppress

import pytest

from framework.architecture import Projection
from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner.roofline import roofline
from framework.planner.weights import distinct_weights
from framework.tasks import plan as task

HEADLINE = "model=deepseek quant=w8a8_int8 tp=8"


@pytest.mark.parametrize(
    ("model", "parameters"),
    [("smollm2", 134_515_008), ("qwen3_8b", 8_190_735_360), ("qwen3_30b_a3b", 30_532_122_624)],
)
def test_weight_bytes_equal_the_published_parameter_count(assessed, model, parameters):
    assert assessed(f"model={model} hardware=h100").memory.weight_bytes == 2 * parameters


@pytest.mark.parametrize(
    ("quant", "scales"),
    [("w8a8_int8", 128 + 64 + 64 + 256 + 256 + 256 + 256), ("fp8", 1280)],
)
def test_a_rank_holds_its_share_and_its_scales(assessed, folder, quant, scales):
    memory = assessed(f"{folder()} hardware=h100 tp=2 quant={quant}").memory
    layer = 256 * (128 + 64 + 64 + 128 + 3 * 256) + 4 * scales
    assert memory.weight_bytes == 2 * layer + 2 * (2 * 500 * 256 + 5 * 256)
    assert memory.token_bytes == 2 * 2 * 64 * 2


def test_a_ragged_block_has_a_scale_too(assessed, folder):
    memory = assessed(f"{folder(intermediate_size=130)} hardware=h100 quant=fp8_block").memory
    layer = 256 * (256 + 128 + 128 + 256 + 3 * 130) + 4 * (4 + 2 + 2 + 4 + 3 * 4)
    assert memory.weight_bytes == 2 * layer + 2 * (2 * 1000 * 256 + 5 * 256)


def test_one_expert_stands_for_all(assessed):
    def values(weight):
        return weight.outputs * weight.inputs if isinstance(weight, Projection) else weight.size

    small = "model.config_overrides.num_hidden_layers=4"
    architecture = assessed(f"model=deepseek hardware=h200 {small}").source.architecture
    counted = sum(
        values(w) * (moe.experts if moe else 1) for w, moe in distinct_weights(architecture)
    )
    assert counted == sum(map(values, architecture.weights()))


def test_the_headline_needs_h200s_and_every_suggestion_works(assessed, refused):
    refusal = refused(f"{HEADLINE} hardware=h100")
    assert "does not fit the H100" in str(refusal)
    assert refusal.alternatives == ["quant=nvfp4", "tp=16", "hardware=h20"]
    for overrides in refusal.alternatives:
        assert assessed(f"{HEADLINE} hardware=h100 {overrides}").memory.token_bytes == 61 * 576 * 2


@pytest.mark.parametrize(
    ("overrides", "first"),
    [
        ("model=qwen3_8b hardware=h100 cache.pool_tokens=9000000", "cache.pool_tokens="),
        ("model=llama3_8b hardware=h100 memory_fraction=0.3 model.max_len=99999", "model.max_len="),
        ("model=qwen3_30b_a3b hardware=h100 dtype=float32", "dtype=auto"),
        ("model=deepseek hardware=a100_80gb", "tp=16"),
    ],
)
def test_the_nearest_remedy_comes_first(assessed, refused, overrides, first):
    suggestion = refused(overrides).alternatives[0]
    assert suggestion.startswith(first)
    assessed(f"{overrides} {suggestion}")


@pytest.mark.parametrize(
    ("overrides", "suggestion"),
    [
        ("hardware=h100 quant=nvfp4 quant.scheme=w4a4", "quant.scheme=null"),
        (
            "hardware=h100 quant=torchao quant.scheme=static moe=triton model=qwen3_30b_a3b",
            "quant=w8a8_int8 quant.scheme=null",
        ),
        ("hardware=a100_80gb cache.dtype=fp8", "cache.dtype=auto"),
        ("hardware=h100 speculative=ngram cache.page_size=2", "speculative=none"),
    ],
)
def test_every_suggestion_works_when_it_is_added(assessed, refused, overrides, suggestion):
    suggestions = refused(overrides).alternatives
    assert suggestion in suggestions
    assert all(assessed(f"{overrides} {each}").memory.fits for each in suggestions)


def test_the_roofline_follows_the_formats_gemms_and_the_caches_bytes(assessed):
    plain, packed, narrow, cached = (
        roofline(assessed(f"model=qwen3_0_6b hardware=h100 {override}"))
        for override in ("quant=none", "quant=nvfp4", "quant=fp8", "cache.dtype=fp8")
    )
    assert packed.prefill == plain.prefill < narrow.prefill / 1.5
    assert cached.decode_batched > 1.8 * plain.decode_batched  # KV is nearly all that is read


def test_decoding_alone_reads_each_weight_once(assessed):
    limits = roofline(assessed("model=qwen3_8b hardware=h100"))
    read = 2 * (8_190_735_360 - 151_936 * 4096) + 1024 * 147_456
    assert limits.decode_alone == pytest.approx(3e12 / read, rel=0.01)
    assert limits.decode_alone < limits.decode_batched < limits.prefill < 798e12 / 13e9


def test_the_task_reports_in_text_and_json(tmp_path, capsys):
    def plan(overrides):
        output = tmp_path / "plan.json"
        with suppress(ConfigError):
            task.run(compose(["task=plan", f"output={output}", *overrides.split()]))
        return json.loads(output.read_text()), capsys.readouterr().out

    fitting, text = plan(f"{HEADLINE} hardware=h200")
    assert fitting["fits"] and "It fits" in text and f"{fitting['kv_tokens']:,} tokens" in text
    assert fitting["download_bytes"] == pytest.approx(675e9, rel=0.01)
    pool = fitting["kv_tokens"] * fitting["kv_bytes_per_token_per_rank"]
    used = pool + fitting["weight_bytes_per_rank"] + fitting["workspace_bytes_per_rank"]
    assert used == pytest.approx(0.95 * 139.8 * 2**30, rel=1e-3)

    large, text = plan(f"{HEADLINE} hardware=h100")
    assert (large["fits"], large["kv_tokens"]) == (False, 0) and "It fits" not in text
    assert large["weight_bytes_per_rank"] == fitting["weight_bytes_per_rank"]

    unsupported, _ = plan("tp=2 hardware=h100")
    assert unsupported.keys() == fitting.keys()
    assert not unsupported["fits"] and "9 heads" in unsupported["refusal"]
