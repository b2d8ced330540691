"""Tables and searches for the weight-only kernels."""

import math

import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework.config.compose import compose
from framework.planner.planning import check
from framework.tuning.bench import GpuBench
from framework.tuning.compilers import Compilers
from framework.tuning.jobs import Job
from framework.tuning.moves import neighbours
from framework.tuning.packed import META, PackedGemm
from framework.tuning.search import Search
from framework.tuning.store import Store
from framework.tuning.survey import find_gemms
from partita_kernels.gemm.shape import GemmShape
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import use_tables
from partita_kernels.gemm.tuned import Tables, read_table
from partita_kernels.gpu import STAND_INS
from partita_kernels.operands import Activations, Packing
from partita_kernels.weight_only import fused, tuned
from tests.tuning.test_search import Clock, Instant

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROLES = {
    "whole": Packing("int4", 0, 128),
    "gated": Packing("fp4", 0, 16, ("gains",)),
    "terms": Packing("int4", 0, 32, ("zeros",)),
    "experts_up": Packing("fp4", 0, 32),
    "experts_down": Packing("int8", 0, 128),
}


def gemm_of(role, dtype="float16", outputs=96, inputs=288):
    experts, choices, routed = (3, 2, 6) if role.startswith("experts") else (0, 0, 0)
    shape = GemmShape(role, "", outputs, inputs, experts, choices)
    gemm = PackedGemm(shape, "plain", dtype, 1, routed, packing=ROLES[role])
    return msgspec.structs.replace(gemm, shape=GemmShape.of(role, gemm.matrix(META), choices))


@pytest.mark.parametrize(
    ("overrides", "format"),
    [
        ("quant=nvfp4", "fp4_g16_gains"),
        ("quant=mxfp8", "fp8_g32"),
        ("quant=fp8 quant.scheme=w8a16", "fp8_g0"),
        ("quant=w4a16 quant.scheme=g64_act_order", "int4_g64_zeros_input_groups"),
    ],
)
def test_a_models_gemms_are_found_and_can_be_made_again(overrides, format):
    model = "model=qwen3_30b_a3b hardware=h100 model.config_overrides.num_hidden_layers=1"
    config = compose(f"{model} {overrides}".split())
    gemms = find_gemms(config, check(config).plan)
    assert [gemm.shape.role for gemm in gemms] == ["experts_up", "experts_down", "whole", "terms"]
    for gemm in gemms:
        shape = gemm.shape
        assert shape == GemmShape.of(shape.role, gemm.matrix(META), shape.choices)
        assert shape.format == format and gemm.uses_tiles(32)
        assert gemm.uses_tiles(8192) == bool(shape.experts)  # a dense matrix is then widened


def test_a_winner_is_stored_in_format_1_and_reaches_the_kernel(interpreter, tmp_path):
    gemm = gemm_of("terms")
    rules = gemm.rules(16)
    goal = rules._replace(splits=2 * rules.splits)
    clock = Clock(lambda _, tiles: 50 if tiles == goal else 100)
    search = Search(clock, Instant(), Store(tmp_path, "GPU"), Tables())
    search.add(gemm, [16])
    search.run(math.inf, lambda finished: None)
    [file] = tmp_path.iterdir()
    assert "int4_g32_zeros" in file.name and read_table(file).format_version == 1
    use_tables(Tables([tmp_path], "GPU"))
    weight = gemm.weights(torch.device("cpu")).layers[0][0]
    for tokens, tiles in ((9, goal), (16, goal), (8, rules)):
        x = Activations(torch.randn(tokens, 288).half())
        assert fused.linear_partials(x, weight).shape[1] == tiles.splits


@pytest.mark.parametrize("role", ROLES)
def test_other_tiles_run_and_the_check_tells_right_from_wrong(interpreter, monkeypatch, role):
    torch.manual_seed(0)
    gemm, used = gemm_of(role), []
    operands = gemm.weights(torch.device("cpu")).operands(8)
    tiles = gemm.runnable(Tiles(32, 32, 256, 2, 3, band=1, splits=3), 8)
    variant_of, run = fused.variant_of, operands.run
    monkeypatch.setattr(
        fused, "variant_of", lambda *each: used.append(each[1]) or variant_of(*each)
    )
    assert operands.is_right(tiles) and used.count(tiles) == 2
    monkeypatch.setattr(operands, "run", lambda tiles: run(tiles) * 1.05)
    assert not operands.is_right(tiles)


ANY_TILES = st.builds(
    Tiles, *[st.integers(1, 600)] * 6, st.booleans(), st.booleans(), *[st.integers(1, 99)] * 2
)


@given(ANY_TILES, st.sampled_from(list(ROLES)), st.booleans())
def test_what_was_timed_is_what_runs(tiles, role, pipelined):
    gemm, rules = gemm_of(role), Tiles(64, 64, 128, 4, 4, tma=pipelined)
    fitted = tuned.runnable(tiles, gemm.shape, gemm.matrix(META), rules)
    assert tuned.runnable(fitted, gemm.shape, gemm.matrix(META), rules) == fitted
    assert pipelined or not fitted.tma
    assert not (gemm.shape.experts and pipelined) or (fitted.m, fitted.tma) == (rules.m, True)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["gated", "terms", "experts_up"])
def test_a_worker_compiles_the_pipelines_tiles(tmp_path, role):
    gemm = gemm_of(role, "bfloat16")
    with Compilers(1, str(tmp_path)) as compilers:
        for tiles in (Tiles(16, 64, 64, 4, 2, tma=True), Tiles(128, 256, 256, 8, 8, tma=True)):
            compilers.submit(msgspec.json.encode(Job(gemm, 32, tiles, STAND_INS[90])))
            assert [failure for _, failure in compilers.collect(timeout=120)] == [""]
    assert len(list(tmp_path.glob("triton/*/_packed_pipeline.cubin"))) >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("role", ["gated", "terms", "experts_up"])
def test_the_rules_neighbours_are_timed_and_right(tmp_path, role):
    gemm, bench = gemm_of(role, "bfloat16", 352, 1056), GpuBench(tmp_path / "lock")
    rules = gemm.rules(32)
    for tiles in (rules, *neighbours(gemm, 32, rules)):
        assert 0 < bench.microseconds(gemm, 32, tiles) < math.inf, tiles
        assert bench.is_right(gemm, 32, tiles), tiles
