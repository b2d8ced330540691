"""cache.dtype=fp8 rounds keys and values once, as they are stored, with a checkpoint's scales."""

import copy
import functools
import json

import pytest
import torch
from msgspec.structs import replace
from transformers import DynamicCache

from framework.control import TensorSpec
from framework.errors import CheckpointError, ConfigError
from framework.weights.update import from_tensors, stand_ins
from partita import LLM, PartitaError
from tests.parallel.threads import on_every_rank
from tests.quant.support import (
    PROMPT,
    edited,
    expected_logprobs,
    logprobs,
    logprobs_with_cache,
    pooled,
    start,
)
from tests.support.checkpoints import FAMILIES
from tests.support.engine import plan_for, reference_model
from tests.support.tensors import assert_errs_no_more

ATTENTION = "model.layers.0.self_attn"
FP8 = "cache.dtype=fp8"
BARE, MODELOPT = ("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")


def rounded(values, scale=1.0):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


class RoundingCache(DynamicCache):
    """`scales` has a pair for each layer. One that is None is calibrated, so that a few clip."""

    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, layer, *arguments, **options):
        pair = self.scales.get(layer, (1.0, 1.0))
        pair = self.scales[layer] = pair or [0.8 * x.abs().max() / 448 for x in (keys, values)]
        return super().update(*map(rounded, (keys, values), pair), layer, *arguments, **options)

    def update_compressed_states(self, keys, *arguments, **options):  # an indexer's
        return super().update_compressed_states(rounded(keys), *arguments, **options)


def with_rounded_cache(path, scales=None):
    cache = functools.partial(RoundingCache, scales=scales or {})
    return pooled(logprobs_with_cache, reference_model(path), cache)


def calibrated(path, folder, names=BARE, fixed=None):
    """Write a copy with scales. Returns transformers' logprobs under them."""
    scales = dict.fromkeys(range(8), fixed)
    expected = with_rounded_cache(path, scales)
    with edited(path, folder) as tensors:
        for output in [name for name in tensors if name.endswith("o_proj.weight")]:
            pair = scales[int(output.split(".")[-4])] or (torch.nan,) * 2  # it reads another's
            for name, scale in zip(names, pair, strict=False):
                tensors[output.replace("o_proj.weight", name)] = torch.as_tensor(scale)
    return expected


def gap(found, expected):
    """A last-bit difference can move a stored value by a whole step, and with it later tokens."""
    return (found - expected).abs().quantile(0.25)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "deepseek_v3"])
def test_it_matches_transformers_with_a_rounding_cache(checkpoints, family):
    path = checkpoints(family)
    engine, usual = start(path, "cache.dtype=fp8"), start(path, "dtype=bfloat16")
    assert 2 * engine.runner.pool.slab.nbytes == usual.runner.pool.slab.nbytes
    expected = with_rounded_cache(path)
    assert (expected - pooled(expected_logprobs, reference_model(path))).abs().median() > 3e-3
    for tokens in (512, 7, 1):
        engine.restart(replace(engine.plan.scheduler, max_batch_tokens=tokens, max_running=1))
        assert (pooled(logprobs, engine) - expected).abs().median() < 1e-4


def test_values_beyond_the_range_saturate(checkpoints, tmp_path):
    with edited(checkpoints("qwen3"), tmp_path) as tensors:
        tensors[f"{ATTENTION}.v_proj.weight"] *= 400
        tensors[f"{ATTENTION}.o_proj.weight"] /= 400
    engine = start(tmp_path, "cache.dtype=fp8")
    assert (pooled(logprobs, engine) - with_rounded_cache(tmp_path)).abs().median() < 1e-4
    assert (engine.runner.pool.planes["model.layers.0.self_attn"][1].float() == 448).any()


@pytest.mark.parametrize(
    ("family", "names", "fixed"),
    [
        ("qwen3", BARE, None),
        ("gemma2", MODELOPT, None),  # a soft cap
        ("gpt_oss", ("attn.k_scale", "attn.v_scale"), None),  # sinks, and a bias after them
        ("qwen3_5_text", MODELOPT, None),  # a gate
        ("gemma4_small", BARE, None),  # layers that read another's cache
        ("mimo_v2_flash", BARE, None),  # a gain on the values, which we apply later
        ("minimax_m3_vl", BARE, None),
        ("llama", ("kv_scale",), (0.003, 0.003)),
        ("deepseek_v3", MODELOPT, (3.0, 3.0)),
        ("glm_moe_dsa", ("k_scale",), (3.0, 3.0)),
    ],
)
def test_a_checkpoints_scales_are_used(checkpoints, tmp_path, family, names, fixed):
    path = checkpoints(family)
    expected = calibrated(path, tmp_path, names, fixed)
    assert gap(pooled(logprobs, start(tmp_path, FP8)), expected) < 1e-4
    assert gap(pooled(logprobs, start(path, FP8)), expected) > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_attention_undoes_the_scales(checkpoints, tmp_path, family):
    """Powers of two change no rounding but that of the smallest values."""
    model = plan_for(path := checkpoints(family)).checkpoint.architecture()
    if any("fp8_cache" in block.branch.lacks for block in model.blocks):
        pytest.skip("it has no FP8 cache")
    with edited(path, tmp_path) as tensors:
        for layer in model.attentions:
            gain = getattr(layer, "deferred_value_gain", 1.0)
            tensors[f"{layer.name}.k_scale"] = torch.tensor(2.0)
            tensors[f"{layer.name}.v_scale"] = torch.tensor(2.0 * gain)
    scaled, plain = start(tmp_path, FP8), start(path, FP8)
    assert scaled.runner.model.context.cache_scales
    assert gap(logprobs(scaled), logprobs(plain)) < 0.01


def test_scales_save_what_would_clip_on_two_ranks(checkpoints, tmp_path):
    loud, scaled = tmp_path / "loud", tmp_path / "scaled"
    with edited(checkpoints("llama"), loud) as tensors:
        for louder, quieter in ("kq", "vo"):
            tensors[f"{ATTENTION}.{louder}_proj.weight"] *= 1024
            tensors[f"{ATTENTION}.{quieter}_proj.weight"] /= 1024
    expected = calibrated(loud, scaled)
    for found in on_every_rank(functools.partial(pooled, logprobs), scaled, FP8, "tp=2"):
        assert gap(found, expected) < 1e-4
    assert gap(pooled(logprobs, start(loud, FP8)), expected) > 0.05
    assert torch.equal(logprobs(start(scaled)), logprobs(start(loud)))


def test_scales_reach_a_result_that_attention_quantises(checkpoints, tmp_path, exact_activations):
    """Powers of two change no rounding, short of the smallest values."""
    path = checkpoints("qwen3")
    calibrated(path, tmp_path, fixed=(0.5, 0.125))
    scaled, plain = (logprobs(start(each, FP8, "quant=fp8_block")) for each in (tmp_path, path))
    assert (scaled - plain).abs().median() < 0.02


@torch.no_grad()
def test_scales_as_modelopt_exports_them(checkpoints, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    with edited(checkpoints("llama"), tmp_path / "loud") as tensors:  # it keeps scales above one
        tensors[f"{ATTENTION}.v_proj.weight"] *= 1024
        tensors[f"{ATTENTION}.o_proj.weight"] /= 1024
    model = copy.deepcopy(reference_model(tmp_path / "loud"))
    rules = [{"quantizer_name": "*", "enable": False}, *quantization.FP8_KV_CFG["quant_cfg"]]
    settings = {"quant_cfg": rules, "algorithm": "max"}
    quantization.quantize(model, settings, lambda m: m(torch.tensor([PROMPT])))
    export_hf_checkpoint(model, export_dir=tmp_path / "scaled")
    exact = expected_logprobs(reference_model(tmp_path / "loud"))
    scaled, clipped = (logprobs(start(tmp_path / name, FP8)) for name in ("scaled", "loud"))
    assert 3 * (scaled - exact).norm() < (clipped - exact).norm()


@pytest.mark.parametrize(
    ("family", "stored", "held"),
    [
        ("qwen3", {"k_scale": [[[0.25]], [[0.5]]], "k_zero_point": [0.0]}, (0.5, 1.0)),  # by head
        ("qwen3", {"k_scale": 1.0, "v_scale": [0.0]}, None),
        ("deepseek_v3", {"k_scale": 0.25, "v_scale": 0.5}, None),
        ("deepseek_v3", {"k_scale": 0.25, "v_scale": 4.0}, (4.0, 4.0)),
    ],
)
def test_which_scales_a_layer_takes(checkpoints, tmp_path, family, stored, held):
    with edited(checkpoints(family), tmp_path) as tensors:
        tensors |= {f"{ATTENTION}.{name}": torch.tensor(value) for name, value in stored.items()}
    assert start(tmp_path, FP8).runner.model.context.cache_scales.get(ATTENTION) == held


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("k_scale", torch.nan, "holds a scale that is NaN"),
        ("v_proj.v_scale", -1.0, "holds a scale that is NaN or out of range"),
        ("v_zero_point", 3.0, "is not zero"),
        ("indexer.k_scale", 3.0, "is 3, and belongs to no layer"),
    ],
)
def test_scales_that_cannot_be_used_are_refused(checkpoints, tmp_path, name, value, cause):
    with edited(checkpoints("qwen3"), tmp_path) as tensors:
        tensors[f"{ATTENTION}.{name}"] = torch.tensor(value)
    with pytest.raises(CheckpointError, match=f"{name} in model.safetensors {cause}.*dtype=auto"):
        start(tmp_path, FP8)


def test_scales_for_another_kind_of_cache_are_refused(checkpoints, tmp_path):
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "int"}}
    with edited(checkpoints("qwen3"), tmp_path / "int8", quantization_config=settings):
        pass
    with edited(checkpoints("qwen3"), tmp_path / "NVFP4"):
        settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "NVFP4"}}
        (tmp_path / "NVFP4/hf_quant_config.json").write_text(json.dumps(settings))
    for kind in ("int8", "NVFP4"):
        assert not plan_for(tmp_path / kind).cache.fp8
        with pytest.raises(ConfigError, match=f"KV scales are for {kind}"):
            plan_for(tmp_path / kind, FP8)


def test_an_update_keeps_the_running_scales(checkpoints, tmp_path):
    calibrated(checkpoints("qwen3"), tmp_path, fixed=(0.03, 0.03))
    name = f"{ATTENTION}.v_scale"
    with LLM(f"model.path={tmp_path}", "device=cpu", FP8) as llm:

        def reply():
            return llm.generate(PROMPT, max_tokens=3, temperature=0, logprobs=0)[0].logprobs

        before = reply()
        with pytest.raises(PartitaError, match=r"v_scale .* 0\.5, .* keeps the 0\.03"):
            llm.update_weights({name: torch.tensor(0.5)})
        llm.update_weights(tmp_path)
        assert reply() == before
    plan = plan_for(tmp_path, FP8)
    plan = replace(plan, cache=replace(plan.cache, scales={ATTENTION: (0.03, 0.03)}))
    announced = stand_ins([TensorSpec(name=name, dtype="float32", shape=[])])  # by a trainer
    assert from_tensors(plan, plan.checkpoint.architecture(), announced).has(name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "fixed", "format"),
    [("qwen3", None, "fp8_block"), ("deepseek_v3", (3.0, 3.0), "none")],
)
def test_scales_on_a_gpu_lose_no_more_than_on_the_cpu(checkpoints, tmp_path, family, fixed, format):
    calibrated(checkpoints(family), tmp_path, fixed=fixed)
    exact = expected_logprobs(reference_model(checkpoints(family)))
    limits = (FP8, f"quant={format}", "scheduler.max_batch_tokens=32", "scheduler.max_running=2")
    gpu, cpu = (start(tmp_path, *limits, f"device={device}") for device in ("cuda", "cpu"))
    assert gpu.runner.model.context.cache_scales
    assert_errs_no_more(logprobs(gpu) - exact, logprobs(cpu) - exact, 1.5)
