"""A quantised head stays packed, and runs on its format's kernels."""

import json
from dataclasses import replace

import pytest
import torch

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.factory.model import build_model
from framework.layers.vocabulary import QUANTIZED_ROWS, VocabularyTable
from framework.parallel.group import Group
from framework.planner.planning import check
from framework.weights.random import RandomSource
from partita_kernels.ops import TritonOps
from tests.parallel.threads import on_every_rank
from tests.quant.libraries import by_compressed_tensors, config_group
from tests.quant.support import assert_runs_as, edited, expected_logprobs, logprobs, start
from tests.quant.test_memory import assert_planned
from tests.support.engine import plan_for, reference_model
from tests.support.tensors import TOLERANCES, assert_close, assert_errs_no_more


def head_of(engine):
    return engine.runner.model._head.weight


@pytest.mark.parametrize(
    ("layers", "head", "format"),
    [
        ("nvfp4", None, "nvfp4"),
        ("fp8_block", None, "fp8_block"),  # two ranks cut one of its blocks
        ("int4", "int8_a16", "w8a16"),
        ("fp8_block", "fp8_channel", "fp8"),
    ],
)
def test_a_stored_head_keeps_its_codes(
    checkpoints, exact_activations, tmp_path, layers, head, format
):
    groups = {"head": config_group(head, ["re:.*lm_head"])} if head else {}
    pair = by_compressed_tensors(checkpoints("llama"), tmp_path, layers, ["re:.*attn"], groups)
    engine = start(pair.quantized)
    assert engine.plan.quantization.head.name == format and head_of(engine).values.itemsize == 1
    assert_runs_as(engine, pair.dequantized)
    assert_planned(pair.quantized)
    for found in on_every_rank(logprobs, pair.quantized, "tp=2"):
        torch.testing.assert_close(found, logprobs(engine), atol=1e-3, rtol=0)
    for override in ("quant=none", "quant.modules.none=[lm_head]"):
        widened = start(pair.quantized, override)
        assert head_of(widened).scales is None
    assert_runs_as(widened, pair.dequantized)


def test_the_tensors_say_whether_a_head_is_quantised(published, checkpoints, tmp_path):
    path = published("llama", "nvfp4_a16").quantized
    settings = json.loads((path / "config.json").read_text())["quantization_config"]
    with edited(path, tmp_path / "unlisted", quantization_config=settings | {"ignore": []}):
        assert plan_for(path).quantization.head.name == "none"
    assert plan_for(tmp_path / "unlisted").quantization.head.name == "none"
    static = by_compressed_tensors(checkpoints("llama"), tmp_path, "int8_static", [])
    quantization = plan_for(static.quantized).quantization
    assert quantization.scheme == "static" and quantization.head.target.endswith(".Int8")


def test_modelopts_list_names_the_head_before_any_download(tmp_path):
    layers = {"model.layers.0.mlp": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "W4A16_NVFP4"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    config = compose(["model=qwen3_8b"]).model.preset.config | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    packed, plain = (
        check(compose([f"model.path={tmp_path}", "hardware=h100", *more])).memory.weight_bytes
        for more in ((), ("quant.modules.none=[lm_head]",))
    )
    assert plain - packed == 151_936 * (4096 * (16 - 4.5) / 8 - 4)


def test_a_pattern_quantises_the_head_alone(checkpoints, exact_activations, tmp_path):
    with edited(checkpoints("llama"), tmp_path) as twin:
        head = twin["lm_head.weight"]
        scales = head.abs().amax(1, keepdim=True) / 127
        twin["lm_head.weight"] = (head / scales).round() * scales
    overrides = (checkpoints("llama"), "quant.modules.w8a8_int8=[lm_head]")
    engine = start(*overrides)
    assert head_of(engine).values.dtype == torch.int8
    assert_runs_as(engine, tmp_path)
    assert_planned(*overrides)


@pytest.mark.parametrize(
    ("family", "format", "cause"),
    [
        ("qwen2", "w4a16", "no lm_head apart from its embedding"),
        ("llama", "torchao", "cannot hold"),
    ],
)
def test_what_cannot_be_held_is_refused(checkpoints, family, format, cause):
    with pytest.raises(ConfigError, match=cause):
        plan_for(checkpoints(family), f"quant.modules.{format}=[lm_head]")


@pytest.mark.parametrize("format", ["w4a16", "fp8_block"])
def test_the_triton_kernels_give_float32_logits(checkpoints, device, format):
    with torch.device("cpu"):
        plan = plan_for(checkpoints("llama"), f"quant.modules.{format}=[lm_head]", "dtype=float16")
    place = torch.get_default_device()
    model = build_model(plan, place, Group())
    contexts = (replace(model.context, ops=TritonOps()), model.context)
    tables = [VocabularyTable(context, model.architecture.head) for context in contexts]
    for table in tables:
        table.load(RandomSource(0, place))
    for tokens in (1, 5, QUANTIZED_ROWS + 3):
        hidden = torch.randint(-7, 8, (tokens, model.architecture.hidden)).half()
        hidden[:, ::128] = 7  # FP8 then holds every input exactly
        found, expected = (table.logits(hidden) for table in tables)
        assert found.dtype == torch.float32 and found.is_contiguous()
        assert_close(found, expected, TOLERANCES[torch.float16])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "w8a8_int8"])
def test_a_quantised_head_under_graphs(checkpoints, format):
    path, limits = (
        checkpoints("llama"),
        ("scheduler.max_batch_tokens=32", "scheduler.max_running=2"),
    )
    overrides = (f"quant.modules.{format}=[lm_head]", *limits)
    gpu, cpu = (start(path, *overrides, f"device={each}") for each in ("cuda", "cpu"))
    assert len(gpu.runner.graphs) > 0 and head_of(gpu).scales is not None
    wide = start(path, *limits, "device=cuda")
    exact = expected_logprobs(reference_model(path))
    usual = (logprobs(cpu) - exact).abs() + (logprobs(wide) - exact).abs()
    assert_errs_no_more(logprobs(gpu) - exact, usual, 1.5)
    prompts = [list(range(2, 40)), list(range(50, 60))]
    replayed = gpu.run(*({"prompt": prompt, "max_tokens": 4} for prompt in prompts))
    gpu.restart()
    assert [r.tokens for r in replayed] == [r.tokens for r in gpu.complete(prompts, 4)]
