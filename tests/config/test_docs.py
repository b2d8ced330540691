import re
import runpy
import shlex
from pathlib import Path

import pytest

from framework.config.compose import compose

ROOT = Path(__file__).resolve().parents[2]


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run scripts/config_reference.py"


def test_the_migration_table_holds_only_overrides_that_exist():
    overrides = re.findall(r"`([a-z_.]+=[^` ]+)`", (ROOT / "docs" / "migrating.md").read_text())
    assert len(overrides) > 30
    compose(overrides)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    """Each `partita` or `python run.py` line of a page's code blocks, as its arguments."""
    for block in re.findall(r"```\w*\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\$ )?(?:\w+=\S+ )*(?:partita|python run\.py) (.*)", line):
                yield [word for word in shlex.split(found[1], comments=True) if word != "&"]


def test_every_command_in_the_docs_composes(monkeypatch):
    monkeypatch.chdir(ROOT)
    checked = 0
    for page in PAGES:
        for words in commands(page):
            if "--config-dir" in words or any(re.match(r"recipe=.*/|hydra", w) for w in words):
                continue  # they need the reader's own files, or are Hydra's to read
            overrides = [word for word in words if not word.startswith("-")]
            if "-m" in words:
                overrides = [word.partition(",")[0] for word in overrides]
            compose(overrides)
            checked += 1
    assert checked > 25


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
