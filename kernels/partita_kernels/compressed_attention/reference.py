"""One vector is both key and value. Its trailing channels are rotated, in adjacent pairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from partita_kernels.indexer.reference import Lookup
from partita_kernels.norm.reference import rms_norm
from partita_kernels.rope.reference import rotate, store_lines

MOST_KEYS = 1 << 15  # gathered at once


class Lines(NamedTuple):
    """A cache with a line for every `ratio` tokens, which lies in the page of the last of them."""

    cache: Tensor  # [pages, 1, cdiv(page_size, ratio), width]
    lookup: Lookup
    ratio: int = 1


def line_numbers(lines: Lines, rows: Tensor, indices: Tensor) -> Tensor:
    """Where requests keep their lines of these `indices`, within the flattened cache."""
    lasts, size = (indices + 1) * lines.ratio - 1, lines.lookup.page_size
    pages = lines.lookup.pages[rows, lasts // size].long()
    return pages * lines.cache.shape[2] + lasts % size // lines.ratio


def _gather(lines: Lines, rows: Tensor, indices: Tensor, seen: Tensor) -> Tensor:
    """float32 [tokens, indices, width], with zeros for what is not `seen`."""
    places = torch.zeros_like(seen, dtype=torch.int64)
    places[seen] = line_numbers(lines, *(x.expand_as(seen)[seen] for x in (rows[:, None], indices)))
    return lines.cache.flatten(0, 2)[places].float().masked_fill_(~seen[..., None], 0)


def _rotate_trailing(x: Tensor, angles: Tensor) -> Tensor:
    first = x.shape[2] - 2 * angles.shape[2]
    return torch.cat((x[..., :first].float(), rotate(x[..., first:], angles, True)), dim=2)


def rotate_heads(
    x: Tensor, angles: Tensor, *, eps: float | None = None, back: bool = False, groups: int = 1
) -> Tensor:
    """x [tokens, heads, dim] as [tokens, groups, *], where each group is contiguous on its own.

    With `eps`, a norm without weights comes first. `back` undoes the rotation.
    """
    wide = x if eps is None else rms_norm(x, x.new_ones(1), eps)
    if back:
        angles = torch.stack((angles[:, 0], -angles[:, 1]), dim=1)
    grouped = _rotate_trailing(wide, angles).to(x.dtype).reshape(len(x), groups, -1)
    return grouped.transpose(0, 1).contiguous().transpose(0, 1)


def norm_rope_and_store(
    x: Tensor, angles: Tensor, slots: Tensor, cache: Tensor, *, norm: Tensor, eps: float
) -> tuple[()]:
    """Cache x [tokens, dim], after an RMS norm and the rotation."""
    store_lines(cache, slots, _rotate_trailing(rms_norm(x, norm, eps)[:, None], angles))
    return ()


def copy_and_store(x: Tensor, slots: Tensor, cache: Tensor) -> tuple[()]:
    store_lines(cache, slots, x[:, None])
    return ()


def _group_ends(lookup: Lookup, ratio: int) -> tuple[Tensor, Tensor]:
    """The rows and positions of the tokens that complete a group."""
    ends = (lookup.positions + 1) % ratio == 0
    return lookup.rows[ends], lookup.positions[ends]


def average(
    inputs: Lines, entries: Lines, norm: Tensor, frequencies: Tensor, gain: float, eps: float
) -> None:
    """As `compress`, where an entry is the plain mean of its lines and the norm scales by 1 +
    `norm`. Here the leading channels are rotated, in halves, and `gain` multiplies them."""
    ratio = entries.ratio
    rows, lasts = _group_ends(inputs.lookup, ratio)
    if not len(rows):
        return
    places = lasts[:, None] + torch.arange(1 - ratio, 1, device=rows.device)
    pooled = _gather(inputs, rows, places, places >= 0).mean(1, keepdim=True)
    radians = places[:, :1].float() * frequencies
    angles = torch.stack((radians.cos(), radians.sin()), dim=1) * gain
    rotated = rotate(rms_norm(pooled, 1 + norm.float(), eps), angles, False)
    store_lines(entries.cache, line_numbers(entries, rows, lasts // ratio), rotated)


def compress(
    inputs: Lines,
    entries: Lines,
    bias: Tensor,
    norm: Tensor | None,
    frequencies: Tensor,
    eps: float,
) -> None:
    """Write the entry of each group that one of the step's tokens completes.

    A line of `inputs` is a token's values and then their gates, to which `bias` [ratio, *] adds.
    Channel by channel, a softmax of the gates weights the group's values. The result gets any
    `norm`, and is rotated as the group's first token is. Where values and gates are twice as wide
    as an entry, their first halves serve the next group, whose softmax then spans both.
    """
    ratio, dim = entries.ratio, entries.cache.shape[3]
    rows, lasts = _group_ends(inputs.lookup, ratio)
    if not len(rows):
        return
    series = bias.shape[1] // dim
    places = lasts[:, None] + torch.arange(1 - series * ratio, 1, device=rows.device)
    values, gates = _gather(inputs, rows, places, places >= 0).chunk(2, dim=2)
    gates = (gates + bias.repeat(series, 1)).masked_fill_(places[..., None] < 0, -torch.inf)
    if series == 2:
        values, gates = (
            torch.cat((x[:, :ratio, :dim], x[:, ratio:, dim:]), dim=1) for x in (values, gates)
        )
    pooled = (values * gates.softmax(1)).sum(1, keepdim=True)
    if norm is not None:
        pooled = rms_norm(pooled, norm, eps)
    radians = (lasts + 1 - ratio)[:, None].float() * frequencies
    rotated = _rotate_trailing(pooled, torch.stack((radians.cos(), radians.sin()), dim=1))
    store_lines(entries.cache, line_numbers(entries, rows, lasts // ratio), rotated)


def attend(
    queries: Tensor,
    recent: Lines,
    entries: Lines | None,
    chosen: Tensor | None,
    sinks: Tensor,
    *,
    window: int,
    scale: float,
) -> Tensor:
    """[tokens, heads, dim], over the last `window` tokens and the entries of complete groups.

    With `chosen` [tokens, top_k], a token reads only those entries; it has no more of them than
    it has complete groups. `sinks` are float32 logits, one a head, that have no value.
    """
    rows, positions = recent.lookup.rows, recent.lookup.positions[:, None]
    places = positions - torch.arange(window, device=rows.device)
    sources = [(recent, places, places >= 0)]
    if entries:
        counts = (positions + 1) // entries.ratio
        most = int(counts.max()) if chosen is None else chosen.shape[1]
        every = torch.arange(most, device=rows.device).expand(len(rows), -1)
        sources.append((entries, every if chosen is None else chosen, every < counts))
    return _attend_to(queries, sources, sinks, scale)


def attend_groups(
    queries: Tensor, lines: Lines, chosen: Tensor, *, group: int, scale: float
) -> Tensor:
    """As `attend`, over the tokens of the `chosen` groups and of the unfinished one. No sinks."""
    lengths = lines.lookup.positions[:, None] + 1
    members, complete = torch.arange(group, device=queries.device), lengths // group * group
    places = (chosen[..., None] * group + members).flatten(1)
    listed = torch.arange(places.shape[1], device=queries.device) < complete
    sources = [(lines, complete + members, complete + members < lengths), (lines, places, listed)]
    no_sinks = torch.full(queries.shape[1:2], -torch.inf, device=queries.device)
    return _attend_to(queries, sources, no_sinks, scale)


def _attend_to(
    queries: Tensor, sources: list[tuple[Lines, Tensor, Tensor]], sinks: Tensor, scale: float
) -> Tensor:
    """A source has, for each token, some indices of its lines and which of them count."""
    rows = sources[0][0].lookup.rows
    seen = torch.cat([own for _, _, own in sources], dim=1)
    out, step = torch.empty_like(queries), max(1, MOST_KEYS // seen.shape[1])
    for tile in (slice(first, first + step) for first in range(0, len(rows), step)):
        parts = [_gather(lines, rows[tile], at[tile], own[tile]) for lines, at, own in sources]
        keys = torch.cat(parts, dim=1)
        scores = queries[tile].float() @ keys.mT * scale
        scores.masked_fill_(~seen[tile, None], -torch.inf)
        logits = torch.cat((scores, sinks[:, None].expand(len(keys), -1, 1)), dim=2)
        out[tile] = logits.softmax(2)[..., :-1] @ keys
    return out
