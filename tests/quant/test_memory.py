"""The bytes that weights take, once loaded and while they are converted."""

import functools
import sys
import weakref
from unittest.mock import Mock

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework.architecture import Projection
from framework.config.compose import compose
from framework.factory.model import build_model
from framework.parallel.group import Group
from framework.planner.declarations import declared
from framework.planner.plan import Quantization
from framework.planner.planning import check
from framework.planner.weights import Layout
from framework.quant.scaled import Fp8Block, Int8
from framework.quant.unquantized import Unquantized
from framework.quant.weight_only import Nvfp4
from framework.weights import source
from framework.weights.loader import GPU_READERS
from framework.weights.source import Stored
from tests.quant.support import loaded_tensors, logprobs, start
from tests.support.checkpoints import FAMILIES

FORMATS = ["none", "w8a8_int8", "fp8", "fp8_block", "nvfp4", "w4a16", "torchao"]
BITS = {"none": 16, "w8a8_int8": 8, "fp8": 8, "fp8_block": 8, "nvfp4": 4.5}
BITS |= {"w4a16": 4.125, "w8a16": 8.125, "mxfp4": 4.25, "mxfp8": 8.25}


def held_bytes(model):
    storages = (tensor.untyped_storage() for tensor in loaded_tensors(model.parts))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def assert_planned(path, *overrides):
    overrides = (*overrides, "dtype=bfloat16")
    planned = check(compose([f"model.path={path}", "device=cpu", *overrides])).memory.weight_bytes
    model = start(path, *overrides).runner.model
    assert model.nbytes == held_bytes(model)
    assert planned == pytest.approx(model.nbytes, rel=0.01)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_planned_bytes_are_the_loaded_ones(checkpoints, family, format):
    if format == "torchao":
        pytest.importorskip("torchao")
    assert_planned(checkpoints(family), f"quant={format}")


@pytest.mark.parametrize("format", [name for name in BITS if name not in FORMATS])
def test_planned_bytes_of_the_other_formats(checkpoints, format):
    assert_planned(checkpoints("deepseek_v3"), f"quant={format}")


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama", "int8_static"), ("deepseek_v3", "int8"), ("qwen3_moe", "NVFP4_DEFAULT_CFG")],
)
def test_planned_bytes_of_published_checkpoints(published, family, scheme):
    assert_planned(published(family, scheme).quantized)


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("preset", ["smollm2", "granite_moe"])
def test_bytes_are_within_five_percent_of_the_formats_arithmetic(preset, format):
    overrides = [f"model={preset}", f"quant={format}", "device=cpu", "dtype=bfloat16"]
    plan = check(compose(overrides)).plan
    model = build_model(plan, torch.device("meta"), Group())
    matrices = [w for w in model.architecture.weights() if isinstance(w, Projection)]
    bits = sum(w.outputs * w.inputs * (BITS[format] if w.quantizable else 16) for w in matrices)
    assert model.nbytes == pytest.approx(bits / 8, rel=0.05)


def every_scheme():
    for name, option in compose([]).catalog.quant.items():
        if option.target:
            format = declared("quant", option)
            for scheme, each in (format.schemes or {"": format}).items():
                marks = [pytest.mark.gpu] * (name == "torchao" and each.needs_gpu)
                yield pytest.param(name, scheme, each, marks=marks, id=f"{name}-{scheme}")


def bits_a_weight(name, scheme):
    """A code, and its share of a group's scale and zero point."""
    if name == "torchao":
        return 4 + 32 / 64 if "int4" in scheme else 8
    if name not in ("w4a16", "w8a16"):
        return BITS[name]
    group, _, variant = scheme.partition("_")
    return int(name[1]) + (0 if group == "channel" else (24 if variant else 16) / int(group[1:]))


@functools.cache
def one_layer(preset):
    overrides = (f"model={preset}", "model.config_overrides.num_hidden_layers=1", "hardware=cpu")
    return check(compose([*overrides, "dtype=bfloat16"])).plan


@pytest.mark.parametrize(("name", "scheme", "format"), list(every_scheme()))
def test_every_scheme_takes_its_arithmetic_and_its_plan(name, scheme, format, monkeypatch):
    """Of published layers alone, since an embedding in 16 bits would hide an error."""
    if name == "torchao":
        pytest.importorskip("gemlite" if scheme == "gemlite_int4" else "torchao")
    # W4A4's kernels import FlashInfer, and nothing is multiplied here.
    monkeypatch.setitem(sys.modules, "partita_kernels.nvfp4.blackwell", Mock())
    quantization = Quantization(name=name, target=format.implementation, options=format.options)
    formats, dtype = {quantization.formats[0].key: format}, format.dtypes[0]
    place = torch.device("cuda" if name == "torchao" and format.needs_gpu else "meta")
    # torchao's int4 pads an expert's 768 inputs to 1,024, as the manual says.
    for preset in ("qwen3_8b", "qwen3_30b_a3b")[: 2 - (name == "torchao")]:
        plan = replace(one_layer(preset), quantization=quantization, dtype=dtype)
        model = build_model(plan, place, Group())
        weights = [w for block in model.architecture.blocks for w in block.branch.weights()]
        held = sum(branch.nbytes for branch in model.branches)
        layout = Layout(model.architecture, quantization, formats, dtype)
        assert held == pytest.approx(sum(layout.bytes_of(w, 1) for w in weights), rel=0.01)
        bits = sum(
            w.outputs * w.inputs * (bits_a_weight(name, scheme) if w.quantizable else 16)
            for w in weights
            if isinstance(w, Projection)
        )
        assert held == pytest.approx(bits / 8, rel=0.05)


class PeakBytes(TorchDispatchMode):
    """Of the storage that operations allocate."""

    live = peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = [t.untyped_storage() for t in tree_leaves(arguments) if torch.is_tensor(t)]
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not any((storage := tensor.untyped_storage()) is each for each in given):
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, change):
        self.live += change
        self.peak = max(self.peak, self.live)


@pytest.mark.parametrize("from_fp8", [False, True])
@pytest.mark.parametrize("format", [Unquantized(), Int8(), Fp8Block(), Nvfp4()], ids=type)
def test_conversion_holds_less_than_two_layers(format, from_fp8):
    """Qwen3-8B's largest matrix, as if every reader were converting one at the same time."""
    rows, inputs, layer_values = range(12288), 4096, 192_937_984
    meta = torch.device("meta")
    target = format.allocate((), [rows], inputs, torch.bfloat16, meta)
    codes = torch.empty(len(rows), inputs, dtype=torch.bfloat16, device=meta)
    stored = Stored(codes, rows, range(inputs))
    if from_fp8:
        scales = torch.empty(96, 32, device=meta)
        stored = Stored(codes.to(torch.float8_e4m3fn), rows, range(inputs), scales, (128, 128))
    with PeakBytes() as memory:
        format.write(target, 0, stored)
    assert GPU_READERS * memory.peak < 2 * layer_values * torch.bfloat16.itemsize
    assert memory.peak > 0 or type(format) is (Fp8Block if from_fp8 else Unquantized)


@pytest.mark.parametrize("format", ["none", "w8a8_int8", "nvfp4"])
def test_converting_in_pieces_changes_nothing(published, monkeypatch, format):
    path = published("qwen2", "fp8_block").quantized
    whole = logprobs(start(path, f"quant={format}"))
    monkeypatch.setattr(source, "PIECE_VALUES", 1)
    assert torch.equal(logprobs(start(path, f"quant={format}")), whole)
