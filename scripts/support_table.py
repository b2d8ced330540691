"""Rewrite the support tables in docs/backends.md, by asking the planner about every cell."""

import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from framework.errors import ConfigError  # noqa: E402
from scripts.pages import table, with_generated  # noqa: E402
from tests.backends import cells  # noqa: E402

PAGE = ROOT / "docs" / "backends.md"


def _letters(cell: cells.Cell, folder: Path) -> str:
    plans = {letter: cells.plan_cell(cell, name, folder) for name, letter in cells.HARDWARE.items()}
    return " ".join(key for key, plan in plans.items() if not isinstance(plan, ConfigError)) or "-"


def page() -> str:
    rows: dict[str, dict[str, list[str]]] = {group: {} for group in cells.FEATURES}
    with tempfile.TemporaryDirectory() as folder, cells.libraries_installed():
        for cell in cells.all_cells():
            row = rows[cell.group].setdefault(cell.backend, [f"`{cell.backend}`"])
            row.append(_letters(cell, Path(folder)))
    tables = [
        table([f"`{group}=`", *features], list(rows[group].values()))
        for group, features in cells.FEATURES.items()
    ]
    return with_generated(PAGE, "scripts/support_table.py", tables)


if __name__ == "__main__":
    PAGE.write_text(page())
