"""The wheel, installed away from the checkout. It borrows this environment's dependencies."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from framework.config.describe import group_options
from framework.config.library import Library

ROOT = Path(__file__).resolve().parents[2]
COMPOSE_ALL = """
import json
from framework.config.compose import compose
from framework.config.describe import group_options
from framework.config.library import BUILT_IN, Library
groups = group_options(Library())
for group, options in groups.items():
    for option in options:
        compose([f"{group}={option}"])
print(json.dumps([str(BUILT_IN), groups]))
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    work = tmp_path_factory.mktemp("wheel")
    source, prefix = work / "source", work / "environment"
    for package in ("conf", "framework", "kernels", "model_zoo"):
        shutil.copytree(ROOT / package, source / package)
    for file in ("README.md", "partita.py", "pyproject.toml"):
        shutil.copy(ROOT / file, source)
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", source, cwd=work)
    venv.create(prefix, symlinks=True)
    install = ["install", "--no-index", "--no-deps", "--no-compile", *work.glob("*.whl")]
    run(*pip, "--python", prefix / "bin" / "python", *install, cwd=work)
    shutil.rmtree(source)
    [packages] = prefix.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return prefix


def test_every_option_composes_beside_a_users_own_conf_package(installed, tmp_path, write):
    write("conf/__init__.py", "")
    folder, groups = json.loads(run(installed / "bin" / "python", "-c", COMPOSE_ALL, cwd=tmp_path))
    assert Path(folder).is_relative_to(installed)
    assert groups == group_options(Library())


def test_the_command_runs_in_a_read_only_folder(installed, tmp_path, write):
    write("tuned/config.json", json.dumps(Library().option("model", "smollm2")["preset"]["config"]))
    tmp_path.chmod(0o555)
    output = run(installed / "bin" / "partita", "task=plan", "model.path=tuned", cwd=tmp_path)
    assert str(tmp_path / "tuned") in output and "It fits" in output
    assert [entry.name for entry in tmp_path.iterdir()] == ["tuned"]  # root can write anywhere
