"""Quantised checkpoints written by the formats' own libraries, each beside its dequantised twin."""

import copy
import functools
import re
import shutil
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from framework.arithmetic import cdiv
from tests.quant.support import PROMPT, edited
from tests.support.engine import reference_model

UNQUANTIZED = ["lm_head", r"re:.*\.gate$", "re:.*shared_expert_gate"]


def weights(strategy, kind="int", **more):
    return {"num_bits": 8, "type": kind, "strategy": strategy, **more}


SCHEMES = {
    "int8": "W8A8",
    "int8_tensor": (weights("tensor"), weights("token", dynamic=True)),
    "int8_static": (weights("channel"), weights("tensor")),
    "int8_asymmetric": (weights("channel"), weights("tensor", symmetric=False)),
    "fp8_tensor": "FP8",
    "fp8_channel": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "nvfp4": "NVFP4",
    "nvfp4_a16": "NVFP4A16",
    "int4": "W4A16",
    "int4_asymmetric": (weights("group", num_bits=4, group_size=32, symmetric=False), None),
    "int4_channel": (weights("channel", num_bits=4), None),
    "int8_a16": "W8A16",
    "fp8_a16": (weights("channel", "float"), None),
    "mxfp4": "MXFP4A16",
    "mxfp8": "MXFP8A16",
}


class Pair(NamedTuple):
    quantized: object
    dequantized: object
    modules: object = None  # the library's own, by name


def uneven(tensors):
    """Make scales differ by channel, block and expert, so that a wrong one shows."""
    generator = torch.Generator().manual_seed(0)

    def gains(size, run):
        exponents = torch.rand(cdiv(size, run), generator=generator) - 0.6
        return exponents.exp2().repeat_interleave(run)[:size]

    for name, tensor in tensors.items():
        if re.search(r"(proj\w*|\.w\d)\.weight$", name):
            rows, columns = tensor.shape
            tensor *= (gains(rows, 1) * gains(rows, 128))[:, None] * gains(1, 1)
            tensor *= gains(columns, 16) * gains(columns, 128)


def as_modules(tensors):
    """A module for every matrix, under its name on disk: transformers stacks its experts."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        if tensor.ndim != 2:
            continue
        *path, leaf, _ = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        if leaf == "embed_tokens":
            module = torch.nn.Embedding(*tensor.shape)
        else:
            module = torch.nn.Linear(*tensor.shape[::-1], bias=False)
        module.weight.data = tensor.clone()
        parent.add_module(leaf, module)
    return root


def input_ranges(folder):
    """The least and greatest input of each of transformers' dense layers, on one prompt."""
    model, ranges = reference_model(folder), {}

    def note(name, _, inputs):
        ranges[name] = inputs[0].aminmax()

    linears = [(n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(functools.partial(note, name)) for name, m in linears]
    model(torch.tensor([PROMPT]))
    for hook in hooks:
        hook.remove()
    return ranges


def calibrate(module, input_range):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = module.quantization_scheme, module.weight.data
    wanted, gain = scheme.weights, None
    if wanted.strategy == "tensor_group":
        gain = module.weight_global_scale.data = generate_gparam(*weight.aminmax())
    block = {"tensor": weight.shape, "block": wanted.block_structure}.get(wanted.strategy)
    block = tuple(block or (1, wanted.group_size or weight.shape[1]))
    amax = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    bounds = -amax, amax
    if not wanted.symmetric:
        bounds = weight.unflatten(1, (-1, wanted.group_size)).aminmax(dim=2)
    scales, zeros = calculate_qparams(*bounds, wanted, gain)
    if not wanted.symmetric:
        module.weight_zero_point.data = zeros
    module.weight_scale.data = scales.view(module.weight_scale.shape).float()
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.data = generate_gparam(*input_range)
    elif hasattr(module, "input_scale"):
        low, high = (0.8 * end for end in input_range)  # so that some inputs clip
        scale, zero_point = calculate_qparams(low, high, scheme.input_activations)
        module.input_scale.data, module.input_zero_point.data = scale, zero_point


def config_group(scheme, targets):
    from compressed_tensors.quantization import preset_name_to_scheme

    if isinstance(scheme := SCHEMES[scheme], str):
        return preset_name_to_scheme(scheme, targets)
    return {"targets": targets, "weights": scheme[0], "input_activations": scheme[1]}


@torch.no_grad()
def by_compressed_tensors(source, root, scheme, ignore=UNQUANTIZED, more_groups=()):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    with edited(source, root / "plain") as tensors:
        uneven(tensors)
    model, ranges = as_modules(tensors), input_ranges(root / "plain")
    groups = {"layers": config_group(scheme, ["Linear"]), **dict(more_groups)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=ignore)
    quantization.apply_quantization_config(model, config, show_progress=False)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for name, module in modules.items():
        calibrate(module, ranges.get(name, torch.tensor([-6.0, 7.0])))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    pair = Pair(root / "quantized", root / "dequantized", modules)
    with edited(root / "plain", pair.quantized) as tensors:
        for name in modules:
            del tensors[f"{name}.weight"]
        tensors |= {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    compressor.update_config(pair.quantized)
    dequantized = {name: dequantize(module) for name, module in modules.items()}
    with edited(root / "plain", pair.dequantized) as tensors:
        tensors |= {f"{name}.weight": values for name, values in dequantized.items()}
    return pair


def dequantize(module):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    scheme, scales = module.quantization_scheme, module.weight_scale.float()
    if scheme.format == "pack-quantized":
        reader = BaseCompressor.get_value_from_registry("pack-quantized")
        return reader.decompress(module.state_dict(), scheme)["weight"].contiguous()
    # The library's own decompression would round these to bfloat16.
    if module.weight_scale.dtype == torch.uint8:
        scales = (scales - 127).exp2()
    if not hasattr(module, "weight_packed"):
        return dequantize(module.weight, scales, args=scheme.weights).contiguous()
    rows, pairs = module.weight_packed.shape
    codes = unpack_fp4_from_uint8(module.weight_packed, rows, 2 * pairs, torch.float32)
    gain = getattr(module, "weight_global_scale", None)
    return dequantize(codes, scales, args=scheme.weights, global_scale=gain)


@torch.no_grad()
def by_modelopt(source, root, recipe):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import (
        FP8QTensor,
        MXFP4QTensor,
        MXFP8QTensor,
        NVFP4QTensor,
    )
    from transformers import AutoModelForCausalLM

    with edited(source, root / "plain") as plain:
        uneven(plain)
    model = AutoModelForCausalLM.from_pretrained(root / "plain", experts_implementation="eager")
    prompts = torch.tensor([PROMPT, PROMPT[::-1]])
    if recipe == "MIXED":  # as NVIDIA's Qwen3.6: attention in FP8, and the rest in NVFP4
        settings = copy.deepcopy(quantization.NVFP4_DEFAULT_CFG)
        settings["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{part}_quantizer", "cfg": {"num_bits": (4, 3)}}
            for part in ("weight", "input")
        ]
    else:
        settings = getattr(quantization, recipe)
    quantization.quantize(model, settings, lambda m: m(prompts))
    pair = Pair(root / "quantized", root / "dequantized")
    export_hf_checkpoint(model, export_dir=pair.quantized)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, pair.quantized)
    stored = load_file(pair.quantized / "model.safetensors")
    for name, tensor in plain.items():
        if (scale := stored.get(f"{name}_scale")) is None:
            continue
        if scale.dtype == stored[name].dtype:
            codes = MXFP4QTensor(tensor.shape, tensor.dtype, stored[name])
            plain[name] = codes.dequantize(scale=scale, block_sizes={-1: 32})
        elif scale.dtype == torch.uint8:
            codes = MXFP8QTensor(tensor.shape, tensor.dtype, stored[name])
            plain[name] = codes.dequantize(scale=scale)
        elif (gain := stored.get(f"{name}_scale_2")) is None:
            plain[name] = FP8QTensor(tensor.shape, tensor.dtype, stored[name]).dequantize(
                scale=scale
            )
        else:
            codes = NVFP4QTensor(tensor.shape, tensor.dtype, stored[name])
            plain[name] = codes.dequantize(scale=scale, double_scale=gain, block_sizes={-1: 16})
    shutil.copytree(root / "plain", pair.dequantized)
    save_file(plain, pair.dequantized / "model.safetensors", {"format": "pt"})
    return pair


def gpt_oss_in_mxfp4(source, root):
    """Random codes and scales, and what transformers reads them as."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    pair, seeded = Pair(root / "quantized", root / "dequantized"), torch.Generator().manual_seed(0)
    with (
        edited(source, pair.dequantized) as plain,
        edited(source, pair.quantized, quantization_config=settings) as tensors,
    ):
        for name in [name for name in plain if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), generator=seeded).byte()
            scales = torch.randint(119, 123, groups, generator=seeded).byte()
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = blocks, scales
            plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return pair[:2]
