"""The order of a step's sequences in the flat batch."""

import numpy as np

from framework.runner.tables import Tables
from framework.scheduler.step import Step
from kernels.attention.interface import LEAST_SHARED, Sequences


def arrange(step: Step, tables: Tables) -> tuple[Sequences, np.ndarray]:
    """The sequences in the order that attention wants, and each one's index in the step."""
    rows, starts, counts = np.array((step.rows, step.starts, step.counts))
    kinds = (counts > 1) * (1 + (starts == 0))
    order = np.argsort(kinds, kind="stable")
    decodes = len(rows) - int(np.count_nonzero(kinds))
    shared = None
    if decodes > 1:
        order[:decodes], shared = _by_prefix(order[:decodes], rows, starts, tables)
    counts = counts[order]
    firsts = np.cumsum(counts) - counts
    return Sequences(rows[order], starts[order], counts, firsts, decodes, shared), order


def _by_prefix(
    decodes: np.ndarray, rows: np.ndarray, starts: np.ndarray, tables: Tables
) -> tuple[np.ndarray, np.ndarray | None]:
    """Put decodes that hold the same leading pages side by side, and count those tokens."""
    page_size = tables.page_size
    probe = (LEAST_SHARED - 1) // page_size
    long = decodes[starts[decodes] >= LEAST_SHARED]
    if len(long) < 2 or len(set(tables.host_pages[rows[long], probe].tolist())) == len(long):
        return decodes, None
    full_pages = starts[decodes] // page_size
    pages = np.ascontiguousarray(tables.host_pages[rows[decodes], : full_pages.max() + 1])
    order = np.argsort(pages.view(f"V{pages[0].nbytes}")[:, 0])
    pages, full_pages = pages[order], full_pages[order]
    differs = pages[1:] != pages[:-1]
    differs[:, -1] = True
    common = np.minimum(differs.argmax(axis=1), np.minimum(full_pages[1:], full_pages[:-1]))
    return decodes[order], np.append(0, common * page_size)
