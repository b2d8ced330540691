"""F27: Granite's sharded quantised weights, against transformers on the dequantised ones."""

import functools
import re

import pytest
import torch
from safetensors.torch import load_file

from framework.checkpoint import fetch_weights
from partita_kernels.nvfp4 import codes as nvfp4
from tests.parallel.threads import on_every_rank
from tests.quant.conftest import exact_activations  # noqa: F401 (a fixture)
from tests.quant.gptq import by_auto_round
from tests.quant.libraries import by_compressed_tensors, gpt_oss_in_mxfp4
from tests.quant.support import PROMPT, edited, expected_logprobs, logprobs, pooled, start
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import random_prompts, reference_model

MODES = ["tensor", "expert"]
FORMATS = ["w8a8_int8", "fp8", "fp8_block", "nvfp4", "torchao"]
EXPERTS = 4
exactly = pytest.mark.usefixtures("exact_activations")


def sharded_logprobs(path, mode, *overrides, prompt=PROMPT):
    return on_two_ranks(functools.partial(logprobs, prompt=prompt), path, mode, *overrides)


def pooled_logprobs(engine):
    return pooled(logprobs, engine)


def on_two_ranks(work, path, mode, *overrides):
    first, second = on_every_rank(work, path, "tp=2", f"parallel={mode}", *overrides)
    assert torch.equal(first, second)
    return first


def unstack(tensors):
    """Quantisers store each expert's matrices singly."""
    for name in [name for name in tensors if name.endswith("put_linear.weight")]:
        layer, parts = name.rsplit(".", 2)[0], ["down"] if "output" in name else ["gate", "up"]
        for index, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{layer}.experts.{index}.{part}_proj.weight"] = rows.clone()


def restack(tensors):
    for layer in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{layer}.experts.{e}.{part}_proj.weight") for e in range(EXPERTS)]
            )
            for part in ("gate", "up", "down")
        )
        tensors[f"{layer}.input_linear.weight"] = torch.cat((gate, up), dim=1)
        tensors[f"{layer}.output_linear.weight"] = down


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Each half of every matrix holds whole 128-wide blocks."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    folder = tmp_path_factory.mktemp("granite")
    return write_checkpoint("granitemoe", folder, num_local_experts=EXPERTS, **sizes)


@pytest.fixture(scope="module")
def published(granite, tmp_path_factory):
    """By compressed-tensors, with scales that differ by channel, block and expert."""

    @functools.cache
    def pair(scheme):
        root = tmp_path_factory.mktemp(scheme)
        with edited(granite, root / "single") as tensors:
            unstack(tensors)
        with pytest.MonkeyPatch.context() as patch:  # transformers cannot load single experts
            patch.setattr(
                "tests.quant.libraries.reference_model", lambda _: reference_model(granite)
            )
            made = by_compressed_tensors(root / "single", root, scheme, ["lm_head", "re:.*router"])
        with edited(made.dequantized, root / "twin") as tensors:
            restack(tensors)
        stored = load_file(made.quantized / "model.safetensors")
        assert sum(name.endswith("down_proj.weight_scale") for name in stored) == 2 * EXPERTS
        return made.quantized, root / "twin"

    return pair


@exactly
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "scheme",
    ["int8", "fp8_tensor", "fp8_channel", "fp8_block", "nvfp4", "int4_asymmetric", "mxfp4"],
)
def test_f27_published_checkpoints(published, scheme, mode):
    quantized, twin = published(scheme)
    expected = expected_logprobs(reference_model(twin))
    torch.testing.assert_close(sharded_logprobs(quantized, mode), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "scheme", "mode", "overrides"),
    [
        ("qwen3_moe", "awq", "tensor", ()),
        ("qwen3_moe", "gptq_act_order", "tensor", ()),
        ("mixtral", "gptq_asymmetric", "expert", ()),
        ("llama", "gptq_int8", "tensor", ()),
        ("llama", "gptq_v2", "tensor", ()),
        ("llama", "gptq", "tensor", ("quant.scheme=g32",)),
    ],
)
def test_gptq_and_awq(checkpoints, tmp_path, family, scheme, mode, overrides):
    pair = by_auto_round(checkpoints(family), tmp_path, scheme)
    expected = expected_logprobs(reference_model(pair.dequantized))
    found = sharded_logprobs(pair.quantized, mode, *overrides)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_gpt_oss_experts_in_mxfp4(checkpoints, tmp_path, mode):
    quantized, dequantized = gpt_oss_in_mxfp4(checkpoints("gpt_oss"), tmp_path)
    expected = expected_logprobs(reference_model(dequantized))
    torch.testing.assert_close(sharded_logprobs(quantized, mode), expected, atol=1e-3, rtol=0)


@exactly
@pytest.mark.parametrize("mode", MODES)
def test_f27_static_scales_and_zero_points(published, mode):
    quantized, _ = published("int8_asymmetric")
    gaps = on_two_ranks(pooled_logprobs, quantized, mode) - pooled_logprobs(start(quantized))
    assert gaps.abs().quantile(0.25) < 1e-4


@pytest.mark.parametrize("dispatcher", ["all_to_all", "low_latency"])
@pytest.mark.parametrize("scheme", ["int8", "fp8_channel", "fp8_block"])
def test_tokens_travel_in_eight_bits_unchanged(published, scheme, dispatcher):
    found, expected = (
        on_two_ranks(pooled_logprobs, published(scheme)[0], "expert", f"parallel.dispatcher={name}")
        for name in (dispatcher, "standard")
    )
    assert (found - expected).abs().quantile(0.25) < 1e-4


def rounded(matrix, format):
    """The nearest values that the format holds."""
    if format == "nvfp4":
        return nvfp4.decode(*nvfp4.quantize(matrix))
    if format == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        holder = torch.nn.Linear(*matrix.shape[::-1], bias=False, device="meta")
        holder.weight = torch.nn.Parameter(matrix.contiguous())
        quantize_(holder, Int8WeightOnlyConfig(set_inductor_config=False))
        return holder.weight.dequantize()
    rows, columns = (128, 128) if format == "fp8_block" else (1, matrix.shape[1])
    blocks = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True) / (127 if format == "w8a8_int8" else 448)
    steps = blocks / scales.clamp_min(1e-30)
    codes = steps.round() if format == "w8a8_int8" else steps.to(torch.float8_e4m3fn).float()
    return (codes * scales).reshape(matrix.shape)


@torch.no_grad()
def assert_converts(folder, format, mode, prompt):
    """A rank sees only its own columns, so a row that is cut gets a scale for each half."""
    if format == "torchao":
        pytest.importorskip("torchao")
    model = reference_model.__wrapped__(folder)  # not the shared one: this one is changed
    cut = "o_proj|down_proj|output_linear" if mode == "tensor" else "o_proj"
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim > 1 and "router" not in name:
            for matrix in weight.view(-1, *weight.shape[-2:]):
                for part in matrix.chunk(2 if re.search(cut, name) else 1, dim=1):
                    part.copy_(rounded(part, format))
    expected = expected_logprobs(model, prompt)
    del model
    found = sharded_logprobs(folder, mode, f"quant={format}", "dtype=float32", prompt=prompt)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@exactly
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", FORMATS)
def test_f27_weights_converted_as_they_load(granite, format, mode):
    assert_converts(granite, format, mode, PROMPT)


@exactly
@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("format", FORMATS)
def test_f27_trained_granite(format, mode):
    folder = fetch_weights("ibm-granite/granite-3.1-1b-a400m-instruct", None)[0].parent
    assert_converts(folder, format, mode, *random_prompts(16, vocabulary=40000))
