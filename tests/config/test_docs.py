import re
import runpy
from pathlib import Path

from framework.config.compose import compose

ROOT = Path(__file__).resolve().parents[2]


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/config_reference.py"


def test_the_migration_table_holds_only_overrides_that_exist():
    overrides = re.findall(r"`([a-z_.]+=[^` ]+)`", (ROOT / "docs" / "migrating.md").read_text())
    assert len(overrides) > 30
    compose(overrides)
