"""The code in the README and the docs."""

import re
import shlex

from tests.support.server import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language=r"\w*"):
    fenced = re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [code for name, code in fenced if re.fullmatch(language, name)]


def shell_lines(page):
    return [line for block in blocks(page) for line in block.replace("\\\n", " ").splitlines()]


def arguments_of(line):
    """None unless it is a `partita` or `python run.py` line."""
    found = re.match(r"(?:\w+=\S+ )*(?:partita|python run\.py) (.*)", line)
    return found and [word for word in shlex.split(found[1], comments=True) if word != "&"]


def commands(page):
    return [words for line in shell_lines(page) if (words := arguments_of(line)) is not None]
