"""The search with a stand-in for the GPU's clock; results are checked in the interpreter."""

import json
import math
import os
import subprocess
import sys
import time

import msgspec
import pytest
import torch

from framework.config.compose import compose
from framework.errors import ConfigError, PartitaError
from framework.planner.planning import check
from framework.tasks import tune as task
from framework.tuning import session
from framework.tuning.bench import Bench, BrokenDevice
from framework.tuning.compilers import Compilers
from framework.tuning.gemms import Gemm
from framework.tuning.jobs import Job
from framework.tuning.search import Search
from framework.tuning.store import Store
from framework.tuning.survey import find_gemms
from partita_kernels.gemm import fused
from partita_kernels.gemm.shape import GemmShape
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import dense_tiles, use_tables
from partita_kernels.gemm.tuned import Tables
from partita_kernels.gpu import STAND_INS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DENSE = Gemm(GemmShape("whole", "w8a8_int8", 128, 256), "int8", "float16", 1)
RULES = DENSE.rules(16)
DEEPER = RULES._replace(stages=RULES.stages + 1)


class Clock(Bench):
    def __init__(self, cost):
        super().__init__(torch.device("cpu"))
        self.cost, self.timed = cost, []

    def microseconds(self, gemm, tokens, tiles):
        self.timed.append((tokens, tiles))
        return self.cost(tokens, tiles)


class Instant:
    """Compilers that take no time."""

    idle = 4

    def __init__(self, *_, refuse=lambda tiles: False):
        self.jobs, self._open, self._refuse = [], [], refuse

    def submit(self, line):
        self.jobs.append(job := msgspec.json.decode(line, type=Job))
        self._open.append((line, "refused" * self._refuse(job.tiles)))

    def collect(self, timeout):
        ended, self._open = self._open, []
        return ended

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


@pytest.fixture
def search(tmp_path, interpreter):
    def search(cost, tokens=(16,), compilers=None, on_progress=lambda finished: None):
        """The tiles that a server would then use."""
        search.clock = cost if isinstance(cost, Clock) else Clock(cost)
        known = Tables([tmp_path], "GPU")
        search.last = Search(search.clock, compilers or Instant(), Store(tmp_path, "GPU"), known)
        search.last.add(DENSE, list(tokens))
        search.last.run(math.inf, on_progress)
        use_tables(Tables([tmp_path], "GPU"))
        return [dense_tiles(n, DENSE.matrix(torch.device("meta")), "whole") for n in tokens]

    return search


def test_climbs_several_steps_compiles_each_variant_once_and_remembers(search):
    goal, compilers = RULES._replace(n=128, stages=4, swap=True, tma=True), Instant()

    def cost(tokens, tiles):
        return 10 + sum(abs(math.log2((a + 1) / (b + 1))) for a, b in zip(tiles, goal, strict=True))

    assert search(cost, (4, 8, 16), compilers) == [goal] * 3
    assert len({job.tiles for job in compilers.jobs}) == len(compilers.jobs)
    assert search(cost, (4, 8, 16)) == [goal] * 3 and not search.clock.timed


@pytest.mark.parametrize(("cost", "expected"), [(98, RULES), (95, DEEPER)])
def test_a_small_gain_is_not_worth_a_variant(search, cost, expected):
    assert search(lambda _, tiles: cost if tiles == DEEPER else 100) == [expected]


@pytest.mark.parametrize(("cost", "shares"), [(89, True), (80, False)])
def test_a_neighbours_tile_is_preferred(search, cost, shares):
    other = RULES._replace(tma=True)

    def clock(tokens, tiles):
        return {DEEPER: 90, other: cost if tokens <= 8 else 100}.get(tiles, 100)

    assert search(clock, (8, 16)) == [DEEPER if shares else other, DEEPER]


def test_one_lucky_timing_does_not_win(search):
    luck = [50]
    assert search(lambda _, tiles: luck.pop() if tiles == DEEPER and luck else 100) == [RULES]
    assert not luck


def test_a_winner_must_not_lose_lower_in_its_range(search):
    assert search(lambda n, tiles: {16: 50, 12: 110}[n] if tiles == DEEPER else 100) == [RULES]


def test_a_wrong_result_does_not_win(search, monkeypatch):
    gemm = fused.matmul

    def skips_a_row(x, weight, bias, tiles, activation):
        out = gemm(x, weight, bias, tiles, activation)
        out[-1] *= tiles != DEEPER
        return out

    monkeypatch.setattr(fused, "matmul", skips_a_row)
    second = RULES._replace(tma=True)
    assert search(lambda _, tiles: {DEEPER: 50, second: 70}.get(tiles, 100)) == [second]
    assert "disagrees with the reference" in "".join(search.last.failures)


def test_goes_on_past_candidates_that_fail(search):
    def cost(_, tiles):
        assert not tiles.tma
        if tiles.warps != 4:
            raise RuntimeError("out of resources")
        return 50 if tiles == DEEPER else 100

    assert search(cost, compilers=Instant(refuse=lambda tiles: tiles.tma)) == [DEEPER]
    assert set(search.last.failures) == {"refused", "RuntimeError: out of resources"}


def test_resumes_without_the_tiles_that_broke_the_gpu(search):
    def cost(_, tiles):
        if tiles == DEEPER:
            raise BrokenDevice("illegal address")
        return 100

    with pytest.raises(PartitaError, match=r"illegal address.*again"):
        search(cost)
    assert search(cost) == [RULES] and search.clock.timed


def test_an_interrupted_search_keeps_its_find_and_goes_on_from_it(search, tmp_path):
    def cost(_, tiles):
        return 50 if tiles == DEEPER else 100

    def interrupt(_):
        if (16, DEEPER) in search.clock.timed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(cost, on_progress=interrupt)
    entry = Store(tmp_path, "GPU").read(DENSE.shape).entries[16]
    assert (entry.tiles.unpacked(), entry.finished) == (DEEPER, False)
    assert search(cost) == [DEEPER] and search.clock.timed[:2] == [(16, RULES), (16, DEEPER)]
    assert Store(tmp_path, "GPU").read(DENSE.shape).entries[16].finished


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize(
    ("role", "encoding", "routed", "shared"),
    [
        ("experts_up", "fp8_group", 3, 1),
        ("experts_down", "int8", 8, 0),
        ("experts_down", "plain", 4, 0),
        ("gated", "fp8", 0, 0),
        ("terms", "fp8_group", 0, 0),
    ],
)
def test_the_check_tells_right_from_wrong(
    interpreter, monkeypatch, tokens, role, encoding, routed, shared
):
    torch.manual_seed(0)
    shape = GemmShape(role, "", 32, 160, 4 * bool(routed), 3 * bool(routed))
    rows = 32 if encoding == "fp8_group" else 1
    gemm = Gemm(shape, encoding, "float16", rows, routed, shared)
    operands = gemm.weights(torch.device("cpu")).operands(tokens)
    tiles, run = gemm.rules(tokens), operands.run
    assert operands.is_right(tiles)
    monkeypatch.setattr(operands, "run", lambda tiles: run(tiles) * 1.05)
    assert not operands.is_right(tiles)


@pytest.mark.parametrize(
    ("overrides", "experts", "routed", "shared", "output"),
    [
        ("", "E=257,top=9,N=256", 256, 1, "K=2048"),
        ("parallel=dp_attention", "E=32,top=8,N=2048", 256, 0, "K=16384"),
    ],
)
def test_the_shapes_of_a_rank(overrides, experts, routed, shared, output):
    model = "model=deepseek quant=w8a8_int8 tp=8 hardware=h200"
    fewer = "+model.config_overrides.num_hidden_layers=5"
    config = compose(f"{model} {fewer} {overrides}".split())
    found = {str(each.shape): each for each in find_gemms(config, check(config).plan)}
    up = found[f"experts_up,{experts},K=7168,w8a8_int8"]
    assert (up.routed, up.shared, up.uses) == (routed, shared, 2)
    assert found[f"terms,N=7168,{output},w8a8_int8"].uses == 5


FIND_GEMMS = """
from framework.config.compose import compose
from framework.planner.planning import check
from framework.tuning.survey import find_gemms
model = "model=qwen3_30b_a3b hardware=h100 +model.config_overrides.num_hidden_layers=2"
config = compose(f"{model} quant=w8a8_int8".split())
print(*sorted(f"{gemm.shape.role}:{gemm.uses}" for gemm in find_gemms(config, check(config).plan)))
"""


def test_gemms_that_hopper_streams_in_small_steps_are_found_too():
    environment = os.environ | {"TRITON_INTERPRET": "0"}  # the interpreter streams none
    found = subprocess.check_output([sys.executable, "-c", FIND_GEMMS], env=environment, text=True)
    assert found.split() == ["experts_down:2", "experts_up:2", "terms:2", "whole:2"]


def run_task(tmp_path, *overrides):
    model = ["model=qwen3_30b_a3b", "hardware=h100", "+model.config_overrides.num_hidden_layers=1"]
    task.run(compose(["task=tune", f"cache_dir={tmp_path}", *model, *overrides]))


@pytest.fixture
def pretend(monkeypatch):
    clock = Clock(lambda _, tiles: time.sleep(0.002) or 100 - 5 * tiles.stages)
    clock.is_right = lambda *_: True  # these shapes are too large for the interpreter
    monkeypatch.setattr(session, "_claim_gpu", lambda _: (clock, "Test GPU"))
    monkeypatch.setattr(task, "Compilers", Instant)
    return clock


def test_the_task_keeps_to_its_budget_and_resumes(tmp_path, pretend, capsys):
    # All four GEMMs use tiles here, on a real Hopper GPU too.
    options = ("quant=w8a8_int8", "task.tokens=[128]", f"output={tmp_path}/gains.json")
    run_task(tmp_path, *options, "task.seconds=0.001")
    assert "4 searches are unfinished" in capsys.readouterr().out and not pretend.timed
    run_task(tmp_path, *options)
    assert "unfinished" not in capsys.readouterr().out
    gains = json.loads((tmp_path / "gains.json").read_text())["gains"]
    assert len(gains) == len(list((tmp_path / "tuned").glob("*Test_GPU*.json"))) == 4
    ratios = [row["microseconds"] / row["rules_microseconds"] for row in gains]
    assert min(ratios) < 0.9 and max(ratios) <= 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.tokens=[48]", "such as 64"),
        ("task.seconds=0", "task.seconds"),
        ("moe=torch", "nothing to tune"),
        ("prompt=hi", "no effect"),
    ],
)
def test_refusals(tmp_path, pretend, override, message):
    with pytest.raises(ConfigError, match=message):
        run_task(tmp_path, override)


def test_a_worker_compiles_for_hopper_and_outlives_a_failure(tmp_path):
    def answer(tiles, shared_bytes=227 * 1024):
        compilers.submit(
            msgspec.json.encode(
                Job(DENSE, 16, tiles, STAND_INS[90]._replace(shared_bytes=shared_bytes))
            )
        )
        [(_, failure)] = compilers.collect(timeout=120)
        return failure

    with Compilers(1, str(tmp_path)) as compilers:
        assert "power of 2" in answer(Tiles(24, 32, 64, 4, 2))
        assert answer(RULES) == ""
        assert "shared memory" in answer(RULES, shared_bytes=100)
    assert len(list(tmp_path.glob("triton/*/_dense.cubin"))) == 1


@pytest.mark.slow
def test_workers_agree_on_cache_keys_whichever_kernel_they_meet_first():
    def keys(order):
        code = (
            "from framework.tuning.operands import _experts as e, fused; d = fused._dense;"
            f"[kernel.cache_key for kernel in ({order})]; print(d.cache_key, e.cache_key)"
        )
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        return subprocess.check_output([sys.executable, "-c", code], env=environment)

    assert keys("d, e") == keys("e, d")
