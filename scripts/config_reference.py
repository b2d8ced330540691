"""Write the reference in docs/configuration.md: types from the structs, the rest from conf/.

python scripts/config_reference.py
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec import inspect

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from framework.config.convert import describe_type  # noqa: E402
from framework.config.describe import group_options  # noqa: E402
from framework.config.library import BUILT_IN, PRIMARY, Library  # noqa: E402
from framework.config.schema import Config  # noqa: E402
from scripts.pages import table  # noqa: E402

PAGE = ROOT / "docs" / "configuration.md"
MARKER = "<!-- Generated from here on: python scripts/config_reference.py -->"
LINE = re.compile(r"( *)(\w+): *(.*?) *(?:# (.*))?")


def types(info: inspect.Type, prefix: str = "") -> Iterator[tuple[str, str]]:
    assert isinstance(info, inspect.StructType)
    for field in info.fields:
        if isinstance(field.type, inspect.StructType):
            yield from types(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, describe_type(field.type)


def entries(file: Path, package: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each key of a YAML file, with its value as written and its comment."""
    parents: list[str] = []
    for match in filter(None, map(LINE.fullmatch, file.read_text().splitlines())):
        indent, name, value, comment = match.groups()
        parents[len(indent) // 2 :] = [name]
        if value and name != "_target_":
            yield ".".join(package + parents), value, comment or ""


def page() -> str:
    takes = dict(types(inspect.type_info(Config)))
    keys = [*entries(BUILT_IN / f"{PRIMARY}.yaml", [])]
    for group, option in {"server": "default", "workload": "chat", "slo": "default"}.items():
        keys += entries(BUILT_IN / group / f"{option}.yaml", [group])
    groups = group_options(Library())
    options = [[f"`{g}`", ", ".join(f"`{name}`" for name in names)] for g, names in groups.items()]
    sections = {
        "Groups": table(["Group", "Options, the default first"], options),
        "Keys": table(
            ["Key", "Takes", "Default", "Meaning"],
            [[f"`{key}`", takes[key], f"`{value}`", meaning] for key, value, meaning in keys],
        ),
    }
    for task in groups["task"]:
        own = entries(BUILT_IN / "task" / f"{task}.yaml", ["task"])
        if rows := [[f"`{key}`", f"`{value}`", meaning] for key, value, meaning in own]:
            sections[f"Keys of task={task}"] = table(["Key", "Default", "Meaning"], rows)
    prose = PAGE.read_text().partition(MARKER)[0]
    return f"{prose}{MARKER}\n" + "".join(f"\n## {t}\n\n{body}" for t, body in sections.items())


if __name__ == "__main__":
    PAGE.write_text(page())
