"""The forms that a Hydra user expects. Printing is tested in this process, for speed."""

import logging
import os
import subprocess
import sys
import tomllib

import pytest
import yaml

from framework.cli import main
from framework.config.command import Command
from framework.config.compose import compose
from framework.config.describe import as_values, group_options
from framework.config.library import Library
from framework.errors import ConfigError
from framework.sweep.space import Space
from tests.support.server import ROOT

EXPERIMENT = """\
# @package _global_
defaults:
  - override /task: bench
  - override /quant: torchao
task: {find_rate: true}
quant: {scheme: fp8_weight_only}
model: {max_len: 512}
lora: {adapters: {v1.2: /a, sql: /b}}
tp: 2
"""
MINE = ("--config-dir", "mine")


@pytest.fixture
def printed(capsys, tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    # Hydra's --info adds a handler that prints.
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    write("mine/experiment/mine.yaml", EXPERIMENT)

    def printed(*arguments, status=0):
        with pytest.raises(SystemExit) as end:
            main(arguments)
        logging.root.handlers.clear()
        logging.root.setLevel(level)
        out, errors = capsys.readouterr()
        assert end.value.code == status, errors
        return errors if status else out

    return printed


def test_cfg_job_with_resolve_and_package(printed):
    overrides = "tp=2", "dp=${tp}", "model.max_len=${tp}"
    assert yaml.safe_load(printed("--cfg", "job", *overrides))["dp"] == "${tp}"
    assert yaml.safe_load(printed(*overrides, "-c", "job", "--resolve"))["dp"] == 2
    assert yaml.safe_load(printed("--cfg", *overrides))["dp"] == 2
    part = printed("--cfg=job", "--package", "model", "--resolve", *overrides)
    assert part.startswith("# @package model\n") and yaml.safe_load(part)["max_len"] == 2
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=3"
    assert printed("--cfg", "hydra", "-p", "hydra.launcher.n_jobs", *launcher) == "3\n"


def test_info_lists_what_was_chosen(printed):
    text = printed("--info", *MINE, "+experiment=mine", "recipe=qwen3_8b_h100")
    for part in ("JoblibLauncher", "/mine", "model/qwen3_8b", "experiment/mine", "max_len: 512"):
        assert part in text
    assert "quant: fp8" in printed("--info", "defaults-tree", "quant=fp8")


@pytest.mark.parametrize("flags", ["--cfg", "--cfg all --resolve", "--cfg hydra", "-i config"])
def test_no_form_prints_a_key(printed, write, monkeypatch, flags):
    monkeypatch.setenv("PARTITA_API_KEY", "s3cret")
    write("keys.yaml", "server: {admin_key: s3cret}")
    keys = "recipe=keys.yaml", "server={admin_key:s3cret}", "server.api_key=s3cret,'"
    storage = "hydra/sweeper=optuna", "hydra.sweeper.storage=mysql://u:s3cret@h/db"
    text = printed(*flags.split(), *keys, *storage, "task=bench", "task.url=http://u:s3cret@h")
    assert "<hidden>" in text and "s3cret" not in text


DEPLOYMENT = (
    *("model=qwen3_8b", "quant=torchao", "quant.scheme=fp8_weight_only", "hardware=h200"),
    *("task=generate", "prompt=${a}, it's 1e3", "cache=hierarchical", "attention.prefer=[torch]"),
    *("lora=torch", "lora.adapters.v1.2=/a", "model.served_name=1e3", "tp=2", "dp=${tp}"),
)


def assert_loads_again(printed, write, flags, overrides):
    file = write("printed.yaml", printed(*flags.split(), *overrides))
    assert as_values(compose([f"recipe={file}"])) == as_values(compose(overrides))


@pytest.mark.parametrize("flags", ["--cfg", "--cfg job", "--cfg job --resolve"])
@pytest.mark.parametrize("overrides", [("model.path=owner/name",), DEPLOYMENT])
def test_a_printed_config_loads_again_as_a_recipe(printed, write, flags, overrides):
    assert_loads_again(printed, write, flags, overrides)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--cfg", "--cfg job"])
def test_every_option_loads_again_once_printed(printed, write, flags):
    for group, options in group_options(Library()).items():
        for option in options:
            assert_loads_again(printed, write, flags, [f"{group}={option}"])


def test_a_printed_model_is_known_by_its_preset_alone(printed, write):
    text = printed("--cfg", "model=qwen3_8b").replace("  name: qwen3_8b\n", "")
    assert compose([f"recipe={write('a.yaml', text)}"]).model == compose(["model=qwen3_8b"]).model


def test_a_hidden_key_is_asked_for_again(printed, write):
    recipe = f"recipe={write('a.yaml', printed('--cfg', 'server.api_key=k'))}"
    with pytest.raises(ConfigError, match="give it in PARTITA_API_KEY"):
        compose([recipe])
    assert compose([recipe, "server.api_key=k"]).server.api_key == "k"
    assert compose([recipe, "~server.api_key"]).server.api_key is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_experiment_lies_under_the_command_line(printed, write, encoding):
    write("mine/experiment/mine.yaml", EXPERIMENT.replace("\n", "\r\n").encode(encoding))
    config = compose(["tp=4", "+experiment=mine", "model=qwen3_8b"], ["mine"])
    assert (config.task.name, config.tp, config.model.max_len) == ("bench", 4, 512)
    assert config.choices == {"task": "bench", "model": "qwen3_8b", "quant": "torchao"}
    reference = config.origin.changed({"task": "serve", "quant": "auto"}).compose()
    assert (reference.task.options, reference.quant.scheme, reference.tp) == ({}, None, 4)


def test_the_built_in_experiments():
    assert Command(["+experiment=quick"]).compose().workload.requests == 8
    assert not Command(["+experiment=formats", "--run"]).is_sweep
    command = Command(["+experiment=formats", "tp=1,2"])
    cells = Space(command).grid()
    assert command.is_sweep and len(cells) == 8 and cells[-1].swept == ("quant=fp8_block", "tp=2")
    assert cells[-1].origin.compose().slo.max_kl == 0.05


def test_config_name_is_a_primary_file_or_a_recipe(printed, write):
    write("mine/prod.yaml", "defaults: [partita, {override /quant: fp8}, _self_]\ntp: 2\n")
    config = Command([*MINE, "--config-name", "prod", "dp=3"]).compose()
    assert (config.quant.name, config.tp, config.dp) == ("fp8", 2, 3)
    assert Command([*config.origin.flags, *config.origin.overrides]).compose() == config
    write("mine/saved.yaml", printed("--cfg", "job", *MINE, "-cn", "prod.yaml", "dp=3"))
    assert as_values(Command(["-cp", "mine", "-cn", "saved"]).compose()) == as_values(config)


def test_a_deleted_key_is_gone_or_back_at_its_default(printed):
    deletions = "~tp=2", "~model.max_len", "~lora.adapters.v1.2", "~quant"
    config = compose(["+experiment=mine", "server.port=1", "~server.port", *deletions], ["mine"])
    assert (config.tp, config.model.max_len, config.lora.adapters) == (1, None, {"sql": "/b"})
    assert (config.quant.name, config.quant.scheme, config.server.port) == ("auto", None, 8000)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--cfg jobs", "choose from 'job', 'hydra', 'all')"),
        ("--resolve", "needs --cfg job"),
        ("--cfg job tq=2", "tq is not a key"),
        ("--cfg +experiment=quik", "did you mean experiment=quick?"),
        ("--cfg experiment=quick", "use +experiment=quick"),
        ("--cfg +experiment=bare", "# @package _global_"),
        ("--cfg +experiment=logs", "hydra.callbacks.a has no effect"),
        ("--cfg +experiment=loop", "includes itself"),
        ("--cfg -cn missing", "no --config-dir holds missing.yaml"),
        ("--cfg -cn part", "list partita first"),
        ("--cfg ~tp=7", "another value"),
        ("--cfg ~lora.adapters.sql", "no such entry"),
        ("--cfg hydra.verbos=true", "did you mean hydra.verbose?"),
        ("--cfg hydra hydra.job.chdir=maybe", "not a valid bool"),
        ("-sc install=csh", "bash, zsh, fish"),
    ],
)
def test_a_mistake_is_one_line(printed, write, arguments, expected):
    write("mine/experiment/bare.yaml", "tp: 2")
    write("mine/experiment/logs.yaml", "# @package _global_\nhydra: {callbacks: {a: 1}}")
    write("mine/experiment/loop.yaml", "defaults: [loop]")
    write("mine/part.yaml", "defaults: [{model: smollm2}]")
    [line] = printed(*MINE, *arguments.split(), status=2).splitlines()
    assert expected in line


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("partita quant=fp", "quant=fp8 quant=fp8_block"),
        ("python run.py -m tp=1,2 prompt=it's task=bench task.f", "task.find_rate="),
        ("partita --config-dir mine +experiment=m", "+experiment=mine"),
        ("partita server.api_key=s3cret server.api_key=", "server.api_key=<hidden>"),
        ("partita --config-dir", ""),
    ],
)
def test_tab_completion(printed, monkeypatch, line, offers):
    monkeypatch.setenv("COMP_LINE", line)
    assert printed("-sc", "query=bash").strip() == offers


@pytest.mark.slow
def test_completion_installs_into_bash():
    script = """eval "$(python run.py -sc install=bash)"
        COMP_LINE="python run.py model=qwen3_0" COMP_CWORD=2 hydra_bash_completion
        echo "${COMPREPLY[@]}"
    """
    path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    run = subprocess.run(
        ["bash", "-c", script], cwd=ROOT, env=os.environ | path, capture_output=True
    )
    assert run.stdout == b"model=qwen3_0_6b\n"


def test_verbose_and_a_run_folder_without_keys(partita, tmp_path):
    folder = "hydra.run.dir=runs/${model.name}", "output=${hydra:runtime.output_dir}/plan.json"
    run = partita("task=plan", "hydra.verbose=true", "server.api_key=s3cret", *folder)
    assert run.returncode == 0 and "DEBUG" in run.stderr
    files = {file.name: file.read_text() for file in (tmp_path / "runs/smollm2").rglob("*.*l")}
    assert "task=plan" in files["overrides.yaml"] and "api_key: <hidden>" in files["config.yaml"]
    assert "s3cret" not in run.stdout + run.stderr + "".join(files.values())
    assert (tmp_path / "runs/smollm2/plan.json").is_file()


def test_version(printed):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert printed("--version") == f"partita {project['version']}\n"
