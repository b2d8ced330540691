"""Cutting a step's attention into work items, on the host. `items.py` defines an item."""

from typing import Any, NamedTuple

import numpy as np

from partita_kernels.attention.interface import LEAST_SHARED, Sequences
from partita_kernels.attention.items import RESUME, WHOLE
from partita_kernels.operands import cdiv

LEAST_EXPANDING = 256  # tokens of a prefill; for fewer, expanding a key costs more than it saves


class Cut(NamedTuple):
    """How one launch wants its work."""

    tile_tokens: int
    pieces: int  # cutting the keys adds at most this many items
    grain: int  # cuts fall at multiples of this
    least: int  # keys in a piece, about
    one_wave: bool = False  # there are as many programs as pieces, and each has an SM


class Spans(NamedTuple):
    """Work items as columns: tiles of tokens, each with a range of keys."""

    firsts: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    parts: np.ndarray


def join(*lists: Spans | None) -> Spans:
    present = [spans for spans in lists if spans is not None]
    return Spans(*map(np.concatenate, zip(*present, strict=True))) if present[1:] else present[0]


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[i]` pieces of each i: every piece's owner, and its number within the owner."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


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


def first_keys(positions: np.ndarray, window: int | None, grain: int) -> np.ndarray:
    """Where the work of tokens at these positions begins."""
    if window is None:
        return np.zeros_like(positions)
    begins: np.ndarray = np.maximum(positions - (window - 1), 0) // grain * grain
    return begins


def decode_spans(
    sequences: Sequences, cut: Cut, window: int | None = None
) -> tuple[Spans, Spans | None]:
    """Each decode's own keys, and the prefixes that runs of them share."""
    firsts, counts, rows, starts = (
        array[: sequences.decodes]
        for array in (sequences.firsts, sequences.counts, sequences.rows, sequences.starts)
    )
    begins = first_keys(starts, window, cut.grain)
    own = Spans(firsts, counts, rows, begins, starts + counts, np.full_like(starts, WHOLE))
    shared = sequences.shared
    if shared is None or not (runs := _sharing_runs(shared.tolist(), cut.tile_tokens, cut.grain)):
        return own, None
    leaders, sizes, commons = np.array(runs).T
    run, place = _spread(sizes)
    members, earliest = leaders[run] + place, commons - cut.grain  # no span may be empty
    np.minimum.at(earliest, run, begins[members])
    own.begins[members] = commons[run]
    return own, Spans(firsts[leaders], sizes, rows[leaders], earliest, commons, 0 * commons)


def prefill_spans(sequences: Sequences, tile_tokens: int, keys: str) -> Spans:
    """Each tile of each prefill. `keys` is "all", or "cached" for those before its start."""
    rows, starts, counts, firsts = (array[sequences.decodes :] for array in sequences[:4])
    tiles = (counts + (tile_tokens - 1)) // tile_tokens
    owner, tile = _spread(tiles * (starts > 0) if keys == "cached" else tiles)
    offsets, starts, firsts = tile * tile_tokens, starts[owner], firsts[owner]
    sizes = np.minimum(counts[owner] - offsets, tile_tokens)
    ends = starts if keys == "cached" else starts + offsets + sizes
    return Spans(firsts + offsets, sizes, rows[owner], 0 * ends, ends, 0 * ends + WHOLE)


def expanded_keys(sequences: Sequences, room: int) -> tuple[Sequences, Sequences]:
    """Under MLA, the prefills as they start in the latent space, and the keys that are expanded.

    Those are a prefill's own, and as many before them as there is `room` for. Their `firsts`
    are lines of the expansion.
    """
    rows, starts, counts, firsts = (array[sequences.decodes :] for array in sequences[:4])
    wanted = starts * (counts >= LEAST_EXPANDING)
    taken = np.clip(room - (np.cumsum(wanted) - wanted), 0, wanted)
    left, lengths = starts - taken, taken + counts
    lines = np.cumsum(lengths) - lengths
    return Sequences(rows, left, counts, firsts, 0), Sequences(rows, left, lengths, lines, 0)


def expanded_spans(prefills: Sequences, expanded: Sequences, tile_tokens: int) -> Spans:
    """Each tile of each prefill, against its lines of the expansion."""
    owners, before = np.arange(len(prefills.rows)), expanded.counts - prefills.counts
    spans = prefill_spans(prefills._replace(rows=owners, starts=before), tile_tokens, "all")
    lines, parts = expanded.firsts[spans.rows], np.where(prefills.starts > 0, RESUME, WHOLE)
    return spans._replace(begins=lines, ends=lines + spans.ends, parts=parts[spans.rows])


def write_items(spans: Spans, table: np.ndarray) -> int:
    """Return their count. The longest come first, so that short ones fill the gaps at the end."""
    used = len(spans.firsts)
    table[:used] = np.array(spans).T[np.argsort(spans.begins - spans.ends, kind="stable")]
    table[used:, 1] = 0
    return used


def count_pieces(spans: Spans, cut: Cut) -> np.ndarray:
    lengths = spans.ends - spans.begins
    longest = max(cut.least, cdiv(int(lengths.sum()), cut.pieces * cut.grain) * cut.grain)
    if not cut.one_wave:
        return (lengths + (longest - 1)) // longest
    # One long piece too many would double the time. Take the first limit that makes few enough.
    limits = longest + cut.grain * (np.arange(12)[:, None] * max(16, longest // cut.grain) // 16)
    pieces = (lengths + (limits - 1)) // limits
    long_ones = (pieces * (3 * lengths > limits)).sum(1)
    return pieces[np.argmax(long_ones <= cut.pieces)]


def number_parts(spans: Spans, pieces: np.ndarray, first_parts: np.ndarray) -> np.ndarray:
    """Fill `first_parts`, and return each span's first part: WHOLE if its tokens have no other.

    A token is in one span, or in a shared one, whose part is 0, and then in its own.
    """
    owner, offset = _spread(spans.counts)
    tokens, shares, room = spans.firsts[owner] + offset, pieces[owner], len(first_parts) - 1
    totals = np.bincount(tokens, shares, room).astype(np.int64)
    own_totals = totals[spans.firsts]
    first_parts[0] = 0
    np.cumsum(totals * (totals > 1), out=first_parts[1:])
    return np.where(own_totals == 1, WHOLE, (own_totals - pieces) * (spans.parts == WHOLE))


def cut_keys(spans: Spans, pieces: np.ndarray, first_part: np.ndarray, cut: Cut) -> Spans:
    span, part = _spread(pieces)
    step = (((spans.ends - spans.begins - 1) // (pieces * cut.grain) + 1) * cut.grain)[span]
    firsts, counts, rows, begins, ends, _ = np.array(spans)[:, span]
    begins += part * step
    return Spans(
        firsts, counts, rows, begins, np.minimum(begins + step, ends), first_part[span] + part
    )


class Sections:
    """Arrays of these shapes in one buffer of words, each on a 16-byte boundary."""

    def __init__(self, *shapes: tuple[int, ...]) -> None:
        sizes = [int(np.prod(shape)) for shape in shapes]
        *starts, self.words = np.cumsum([0] + [size + -size % 4 for size in sizes]).tolist()
        self._places = list(zip(starts, sizes, shapes, strict=True))

    def views(self, buffer: Any) -> list[Any]:
        return [buffer[at : at + size].reshape(shape) for at, size, shape in self._places]
