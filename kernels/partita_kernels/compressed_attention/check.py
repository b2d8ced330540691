"""The start-up check of the compressor."""

from typing import Any

from torch import Tensor

from partita_kernels.compressed_attention import reference


def written_entries(kernel: Any, expected: Any, args: tuple[Any, ...]) -> list[Tensor]:
    """The kernel's and the reference's, in copies of the cache. Few of a step's tokens complete
    a group, so each stands in for the last one that did."""
    inputs, entries, *weights = args
    ends = ((inputs.lookup.positions + 1) // entries.ratio * entries.ratio - 1).clamp_min(0)
    inputs = inputs._replace(lookup=inputs.lookup._replace(positions=ends))
    complete = ends > 0
    lines = reference.line_numbers(
        entries, inputs.lookup.rows[complete], ends[complete] // entries.ratio
    )
    found = []
    for compress in (kernel, expected):
        blank = entries._replace(cache=entries.cache.new_zeros(entries.cache.shape))
        compress(inputs, blank, *weights)
        found.append(blank.cache.flatten(0, 2)[lines])
    return found
