"""F36: the plan does not approve what cannot start. And it names the fast kernels that are off."""

import json
import re
import shutil

import pytest
import torch

from framework.config.compose import compose
from framework.errors import PartitaError
from framework.planner import fast_kernels
from framework.tasks import plan as task
from tests.quant.support import edited
from tests.support.checkpoints import write_checkpoint

PIPELINED = ("w4a16", "nvfp4", "mxfp4", "w8a8_int8", "fp8")
NEVER_PIPELINED = (
    *("none", "w8a16", "mxfp8"),
    *("w4a16 quant.scheme=g128_act_order", "fp8 quant.scheme=w8a16"),
)


def plan(*overrides):
    task.run(compose(["task=plan", "device=cpu", *overrides]))


@pytest.mark.parametrize(
    "override", ["tool_parser=hermis", "reasoning_parser=thnk", "chat_template=absent.jinja"]
)
def test_a_wrong_chat_setting(override, capsys, tmp_path):
    with pytest.raises(PartitaError, match=f"model.{override.partition('=')[0]}"):
        plan(f"model.{override}", f"output={tmp_path / 'plan.json'}")
    assert "It fits" not in capsys.readouterr().out
    assert json.loads((tmp_path / "plan.json").read_text())["fits"] is False


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("model.norm.weight", torch.ones(7), "has the shape"),
        ("model.norm.weight", None, "lacks the tensor"),
        ("model.norm.bias", torch.ones(128), "has no place"),
        ("model.norm.weight", torch.ones(128, dtype=torch.int32), "has the type"),
    ],
)
def test_tensors_that_do_not_match(checkpoints, tmp_path, name, tensor, cause):
    with edited(checkpoints("llama"), tmp_path) as tensors:
        tensors.pop(name) if tensor is None else tensors.update({name: tensor})
    with pytest.raises(PartitaError, match=cause):
        plan(f"model.path={tmp_path}")


def test_a_draft_with_pickled_weights_or_none(checkpoints, tmp_path):
    shutil.copy(checkpoints("llama") / "config.json", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "pytorch_model.bin").touch()
    model = f"model.path={checkpoints('llama')}"
    with pytest.raises(PartitaError, match=r"\.bin files can run code"):
        plan(model, "speculative=eagle", f"speculative.path={tmp_path}")
    with pytest.raises(PartitaError, match=r"lacks .*model\.layers\.3"):
        overrides = "model.config_overrides.num_nextn_predict_layers=1"
        plan(f"model.path={checkpoints('deepseek_v3')}", overrides, "speculative=mtp")


def test_sound_folders_fit(tmp_path, capsys):
    plan(f"model.path={write_checkpoint('granitemoe', tmp_path, stacked=True)}")
    (tmp_path / "model.safetensors").unlink()
    plan(f"model.path={tmp_path}")
    assert capsys.readouterr().out.count("It fits") == 2


@pytest.mark.parametrize(
    ("overrides", "triton", "said"),
    [
        ("hardware=h100", "3.6", []),
        (
            "hardware=h100",
            "3.7",
            ["pipelined GEMMs are off: .* 3.7 is installed", "attention is off: .*3.7"],
        ),
        (
            "hardware=b200",
            "3.8",
            ["pipelined GEMMs are off: .*sm_100", "attention is off: .*sm_100"],
        ),
        ("hardware=h100 cache.dtype=fp8", "3.9", []),
        ("hardware=h100 cache.page_size=16", "3.6", ["attention is off: .*page_size=64"]),
        *(
            (f"hardware=l40s quant={format}", "3.6", ["TMA", *gemms, "attention is off: .*sm_89"])
            for format, gemms in (
                *((name, ["GEMMs are off"]) for name in PIPELINED),
                *((name, []) for name in NEVER_PIPELINED),
            )
        ),
        (
            "hardware=b200 model=deepseek_lite quant=none",
            "3.6",
            ["attention is off: .*sm_100", "latent space is off: .*sm_100"],
        ),
        ("hardware=h100 model=deepseek_lite quant=none", "3.6", []),
        ("hardware=h100 model=deepseek_lite quant=none cache.dtype=fp8", "3.6", ["16-bit cache"]),
        (
            "hardware=h100 model=deepseek_lite quant=none model.config_overrides.kv_lora_rank=384",
            "3.6",
            ["latent space is off: .*not 384 and 64"],
        ),
        ("hardware=h100 attention=torch", "3.6", ["attention kernels are off", "graphs are off"]),
    ],
)
def test_fast_kernels_that_are_off_are_named(assessed, monkeypatch, overrides, triton, said):
    monkeypatch.setattr(fast_kernels, "triton_release", lambda: triton)
    notes = assessed(f"model=qwen3_8b quant=fp8_block {overrides}").plan.notes
    assert all(re.search(*pair) for pair in zip(said, notes, strict=True))


def test_the_planner_knows_which_tritons_the_kernels_take():
    from partita_kernels.gpu import GLUON_RELEASES

    assert fast_kernels.GLUON_RELEASES == GLUON_RELEASES
