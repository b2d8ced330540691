"""Every cell of the table in docs/backends.md: composed here, and served with `-m gpu`."""

import re
from contextlib import nullcontext
from importlib.machinery import ModuleSpec

import pytest
import torch

from framework.config.compose import compose
from framework.errors import ConfigError
from framework.planner import libraries
from framework.planner.planning import check
from framework.protocol import LogprobsRequest, Sampling
from scripts import support_table
from tests.backends.cells import HEADS, Cell, all_cells, libraries_installed, plan_cell
from tests.support.checkpoints import write_checkpoint
from tests.support.engine import (
    LocalEngine,
    plan_for,
    random_prompts,
    reference_logprobs,
    reference_model,
)

OUTSIDE = [
    Cell("attention", "flashinfer", "GQA"),
    Cell("sampler", "flashinfer", "Every filter"),
    Cell("moe", "flashinfer_cutlass", "`none`"),
    Cell("moe", "triton_kernels", "`none`"),
]


def test_the_page_shows_what_the_backends_declare():
    assert support_table.page() == support_table.PAGE.read_text(), "run scripts/support_table.py"


@pytest.mark.parametrize("cell", all_cells(), ids=str)
def test_a_cell_is_obeyed_or_refused_with_a_choice_that_works(cell, tmp_path):
    with libraries_installed():
        outcome = plan_cell(cell, "h100", tmp_path)
    if isinstance(outcome, ConfigError):
        assert outcome.cause.startswith(f"{cell.group}={cell.backend} ")
        assert f"{cell.group}=auto" in outcome.alternatives
    else:
        assert getattr(outcome, cell.group).name == cell.backend


@pytest.mark.parametrize("cell", OUTSIDE, ids=str)
def test_a_missing_library_is_refused_with_the_install_command(cell, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "find_spec", lambda name: None)
    refusal = plan_cell(cell, "h100", tmp_path)
    assert re.search("not installed: pip install '(flashinfer-python|git.*triton)", refusal.cause)


def test_a_library_of_the_wrong_kind_or_release_is_refused(tmp_path, monkeypatch):
    spec = ModuleSpec("any", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(libraries, "find_spec", lambda name: spec)
    assert "another package" in libraries.TRITON_KERNELS.why_unusable()
    for version, refused in (("0.6.180", True), ("0.6.18.post1", False)):
        record = tmp_path / version / f"flashinfer_python-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: flashinfer-python\nVersion: {version}\n")
        monkeypatch.syspath_prepend(record.parent)
        assert (f"{version} is installed" in (libraries.FLASHINFER.why_unusable() or "")) == refused


def test_cutlass_refuses_a_split_that_it_cannot_align():
    narrow = ("model=qwen3_30b_a3b", "+model.config_overrides.moe_intermediate_size=24")
    choice = ("tp=2", "moe=flashinfer_cutlass", "hardware=h100")
    with libraries_installed():
        check(compose([*narrow, *choice, "parallel=expert"]))
        with pytest.raises(ConfigError, match=r"multiples of 8.* by 12"):
            check(compose([*narrow, *choice, "parallel=tensor"]))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("hardware=h100", None),
        ("hardware=a100_80gb quant=none", None),
        ("hardware=a100_80gb", "with quant=mxfp4 needs sm_90"),
        ("hardware=h100 model.config_overrides.hidden_size=2848", "64 by 32, .* 2848 by 2880"),
    ],
)
def test_triton_kernels_takes_gpt_oss(overrides, cause):
    config = compose(["model=gpt_oss_20b", "moe=triton_kernels", *overrides.split()])
    with libraries_installed(), pytest.raises(ConfigError, match=cause) if cause else nullcontext():
        assert check(config).plan.moe.name == "triton_kernels"


def distance(engine, prompts, exact):
    """The median gap to transformers in float32. A flipped expert moves a few logprobs far."""
    sampling = Sampling(temperature=0.8, top_k=30, top_p=0.9, seed=1)
    request = {"max_tokens": 30, "sampling": sampling, "logprobs": LogprobsRequest(top=30)}
    gaps = []
    results = engine.run(*({"prompt": prompt} | request for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        expected = reference_logprobs(exact, prompt + result.tokens[:-1])[len(prompt) - 1 :]
        for row, entry in zip(expected, result.logprobs, strict=True):
            gaps.append((row[entry.top_ids] - torch.tensor(entry.top_logprobs)).abs().mean())
            assert entry.logprob >= entry.top_logprobs[-1]
    return torch.stack(gaps).median()


@pytest.mark.gpu
@pytest.mark.parametrize("cell", all_cells(), ids=str)
def test_a_hopper_cell_is_as_near_to_transformers_as_the_torch_backends(cell, tmp_path):
    if isinstance(refusal := plan_cell(cell, "auto", tmp_path), ConfigError):
        pytest.skip(refusal.cause)
    path = write_checkpoint(cell.family, tmp_path / "model", **HEADS[cell.family])
    prefix, *tails = random_prompts(200, 1, 70, seed=5)
    prompts = [prefix + tail for tail in tails] + random_prompts(1, 130)
    limits = ("scheduler.max_batch_tokens=64", "scheduler.max_running=4", "dtype=bfloat16")
    choice = ("device=cuda", f"{cell.group}={cell.backend}")
    ours = LocalEngine(plan_for(path, *limits, *cell.overrides, *choice))
    assert bool(len(ours.runner.graphs)) == ours.plan.cuda_graphs
    rival, exact = LocalEngine(plan_for(path, *limits, *cell.overrides)), reference_model(path)
    assert distance(ours, prompts, exact) < 1.4 * distance(rival, prompts, exact)
