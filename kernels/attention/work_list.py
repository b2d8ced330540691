"""Cutting a step's attention into work items, on the host. `flash.py` defines an item."""

import numpy as np

from kernels.attention.flash import RESUME, WHOLE
from kernels.attention.interface import LEAST_SHARED, Sequences


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` pieces of each i: every piece's owner, and its number within the owner."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _write(items: np.ndarray, *fields: np.ndarray | int) -> None:
    """Longest first, so that the short items fill the gaps at the end."""
    used = np.size(fields[0])
    for column, field in enumerate(fields):
        items[:used, column] = field
    if used > 1:
        items[:used] = items[np.argsort(items[:used, 3] - items[:used, 4], kind="stable")]
    items[used:, 1] = 0


def _sharing_runs(shared: list[int], most: int, grain: int) -> list[tuple[int, int, int]]:
    """(first, size, common tokens) for runs of up to `most` decodes that read a prefix together."""
    runs, first = [], 0
    while first < len(shared):
        size, common = 1, 0
        while size < most and first + size < len(shared):
            wider = shared[first + size] if size == 1 else min(common, shared[first + size])
            if wider < LEAST_SHARED or wider * size <= common * (size - 1):
                break
            size, common = size + 1, wider
        if size > 1:
            runs.append((first, size, common // grain * grain))
        first += size
    return runs


def decode_items(
    sequences: Sequences,
    tile_tokens: int,
    grain: int,
    wanted: int,
    items: np.ndarray,
    first_parts: np.ndarray,
) -> None:
    """Cut the decodes' keys into about `wanted` pieces, at multiples of `grain`.

    That takes at most wanted + 1.5 * decodes items and wanted * tile_tokens + 2 * decodes parts.
    """
    decodes = sequences.decodes
    # A span is a run of tokens and a range of keys; a token has its own and may share one.
    firsts, rows = sequences.firsts[:decodes], sequences.rows[:decodes]
    sizes, begins = np.ones(decodes, np.int64), np.zeros(decodes, np.int64)
    ends = sequences.starts[:decodes] + 1
    runs = []
    if sequences.shared is not None:
        runs = _sharing_runs(sequences.shared.tolist(), tile_tokens, grain)
    if runs:
        leaders, run_sizes, commons = np.array(runs).T
        run_of, place = _spread(run_sizes)
        members = leaders[run_of] + place
        begins[members] = commons[run_of]
        firsts, rows = np.append(firsts, firsts[leaders]), np.append(rows, rows[leaders])
        sizes, ends = np.append(sizes, run_sizes), np.append(ends, commons)
        begins = np.append(begins, np.zeros_like(commons))

    lengths = ends - begins
    longest_piece = max(1, -(-int(lengths.sum()) // (wanted * grain))) * grain
    pieces = (lengths + (longest_piece - 1)) // longest_piece
    parts = pieces[:decodes].copy()
    span, part = _spread(pieces)
    step = ((lengths - 1) // (pieces * grain) * grain + grain)[span]
    piece_begins = begins[span] + part * step
    piece_ends = np.minimum(piece_begins + step, ends[span])
    if runs:  # a token's shared parts come first
        earlier = np.zeros(len(pieces), np.int64)
        earlier[members] = pieces[decodes:][run_of]
        parts += earlier[:decodes]
        part += earlier[span]
    alone = parts == 1
    part[np.append(alone, np.zeros(len(runs), bool))[span]] = WHOLE
    parts[alone] = 0
    first_parts[0] = 0
    np.cumsum(parts, out=first_parts[1 : decodes + 1])
    first_parts[decodes + 1 :] = first_parts[decodes]
    _write(items, firsts[span], sizes[span], rows[span], piece_begins, piece_ends, part)


def prefill_items(sequences: Sequences, tile_tokens: int, keys: str, items: np.ndarray) -> int:
    """Write one item for each tile of each prefill, and return their count.

    `keys` is "all", "cached" (those of earlier steps) or "new" (by their place in the batch, with
    part RESUME where there are cached ones too).
    """
    rows, starts, counts, firsts = (array[sequences.decodes :] for array in sequences[:4])
    tiles = (counts + (tile_tokens - 1)) // tile_tokens
    owner, tile = _spread(tiles * (starts > 0) if keys == "cached" else tiles)
    offsets, starts, firsts = tile * tile_tokens, starts[owner], firsts[owner]
    sizes = np.minimum(counts[owner] - offsets, tile_tokens)
    head = (firsts + offsets, sizes, rows[owner])
    if keys == "new":
        _write(items, *head, firsts, firsts + offsets + sizes, np.where(starts > 0, RESUME, WHOLE))
    else:
        _write(items, *head, 0, starts if keys == "cached" else starts + offsets + sizes, WHOLE)
    return len(owner)
