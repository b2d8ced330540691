"""A hill climb from the rules' tiles, for every GEMM and token count at once.

Compiling is what takes time. So workers compile what most cells want, weighted by each cell's
share of a step, while this process times what is ready. It can stop at any moment.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import msgspec
import torch

from framework.errors import PartitaError
from framework.tuning.bench import Bench, BrokenDevice
from framework.tuning.compilers import Compilers
from framework.tuning.gemms import Gemm
from framework.tuning.jobs import Job
from framework.tuning.moves import is_plausible, neighbours
from framework.tuning.store import Store
from partita_kernels.gemm.tile import Tiles
from partita_kernels.gemm.tiling import UNGROUPED_TOKENS
from partita_kernels.gemm.tuned import Entry, StoredTiles, Tables
from partita_kernels.gpu import current_gpu

LEAST_GAIN = 1.03  # over the rules: each new variant costs every start-up a compilation
LEAST_OWN_GAIN = 1.02  # over a variant that another token count needs anyway
NOISE = 1.01
SAVE_SECONDS = 15.0

Variant = tuple[Gemm, bool, Tiles]  # what one compilation serves


def _variant(gemm: Gemm, tokens: int, tiles: Tiles) -> Variant:
    return gemm, bool(gemm.routed) and tokens <= UNGROUPED_TOKENS, tiles


@dataclass(eq=False)
class Cell:
    """One GEMM at one token count."""

    gemm: Gemm
    tokens: int
    rules: Tiles
    best: Tiles
    seeds: list[Tiles]
    times: dict[Tiles, float] = field(default_factory=dict)  # infinite for those that failed
    verdicts: dict[Tiles, Entry | None] = field(default_factory=dict)
    beside: list["Cell"] = field(default_factory=list)

    @property
    def fewer_tokens(self) -> int:
        """The middle of the range that this cell's entry serves."""
        return self.tokens * 3 // 4 if self.tokens > UNGROUPED_TOKENS else self.tokens

    def untried(self) -> list[Tiles]:
        if self.rules not in self.times:
            return [self.rules]
        if self.times[self.rules] == math.inf:  # there is nothing to compare with
            return []
        at = (self.gemm, self.tokens)
        others = (cell.best for cell in self.beside if is_plausible(*at, cell.best))
        near = (*neighbours(*at, self.best), *neighbours(*at, self.rules))
        wanted = dict.fromkeys((*self.seeds, *others, *near))
        return [tiles for tiles in wanted if tiles not in self.times]


class Search:
    def __init__(self, bench: Bench, compilers: Compilers, store: Store, known: Tables) -> None:
        self._bench, self._compilers, self._store = bench, compilers, store
        self._known = known
        self.cells: list[Cell] = []
        self.failures: Counter[str] = Counter()
        self._compiled: dict[Variant, str | None] = {}  # None: under way; else why it failed, or ""
        self._jobs: dict[bytes, Variant] = {}
        self._groundwork: list[tuple[Gemm, int, Tiles]] = []

    def add(self, gemm: Gemm, token_counts: list[int]) -> None:
        """Leaves out what an earlier search has finished."""
        table, weight = self._store.read(gemm.shape), gemm.matrix(torch.device("meta"))
        cells = []
        for tokens in token_counts:
            if (entry := table.entries.get(tokens)) and entry.finished:
                continue
            rules = gemm.rules(tokens)
            known = self._known.find(gemm.shape, weight, tokens, rules)
            seeds = [gemm.runnable(known, tokens)] if known else []
            cells.append(cell := Cell(gemm, tokens, rules, rules, seeds))
            cell.times = {tiles.unpacked(): math.inf for tiles in table.faulty}
            self._groundwork += [(gemm, n, gemm.rules(n)) for n in (tokens, cell.fewer_tokens)]
        for index, cell in enumerate(cells):
            cell.beside = cells[max(0, index - 1) : index] + cells[index + 1 : index + 2]
        self.cells += cells

    @property
    def trials(self) -> int:
        return sum(len(cell.times) for cell in self.cells)

    def run(self, deadline: float, on_progress: Callable[[int], None]) -> None:
        """Until `time.monotonic()` reaches `deadline`. Progress is the number of finished cells."""
        saved, saving = time.monotonic(), 0.0
        try:
            while time.monotonic() + saving < deadline:
                untried = {cell: tiles for cell in self.cells if (tiles := cell.untried())}
                on_progress(len(self.cells) - len(untried))
                if not untried:
                    break
                self._step(untried)
                if (now := time.monotonic()) > saved + SAVE_SECONDS:
                    self._save()
                    saved = time.monotonic()
                    saving = saved - now
        except KeyboardInterrupt:
            self._save()
            raise
        self._save()

    def _step(self, untried: dict[Cell, list[Tiles]]) -> None:
        urgency = self._urgency()
        self._feed(untried, urgency)
        ready = (
            (cell, tiles)
            for cell in sorted(untried, key=urgency.__getitem__, reverse=True)
            for tiles in untried[cell]
            if self._compiled.get(_variant(cell.gemm, cell.tokens, tiles)) is not None
        )
        pause, idle = time.monotonic() + 0.05, True  # then see to the workers again
        for cell, tiles in ready:
            self._try(cell, tiles)
            idle = False
            if time.monotonic() > pause:
                break
        for job, failure in self._compilers.collect(timeout=0.1 if idle else 0):
            self._compiled[self._jobs.pop(job)] = failure
            if failure:
                self.failures[failure] += 1

    def _urgency(self) -> dict[Cell, float]:
        """A cell's share of the time at its token count, fading as its trials mount up."""
        costs = {cell: cell.times.get(cell.best, math.inf) for cell in self.cells}
        costs = {cell: cost * cell.gemm.uses for cell, cost in costs.items() if cost < math.inf}
        totals: dict[int, float] = {}
        for cell, cost in costs.items():
            totals[cell.tokens] = totals.get(cell.tokens, 0.0) + cost
        return {
            cell: costs[cell] / totals[cell.tokens] / (8 + len(cell.times)) if cell in costs else 1
            for cell in self.cells
        }

    def _feed(self, untried: dict[Cell, list[Tiles]], urgency: dict[Cell, float]) -> None:
        if not self._compilers.idle:
            return
        demand: dict[Variant, float] = {}
        tokens_of: dict[Variant, int] = {}
        for gemm, tokens, tiles in self._groundwork:
            variant = _variant(gemm, tokens, tiles)
            demand[variant], tokens_of[variant] = math.inf, tokens
        for cell, candidates in untried.items():
            for place, tiles in enumerate(candidates):
                variant = _variant(cell.gemm, cell.tokens, tiles)
                demand[variant] = demand.get(variant, 0.0) + urgency[cell] / (4 + place)
                tokens_of[variant] = cell.tokens
        wanted = [variant for variant in demand if variant not in self._compiled]
        wanted.sort(key=demand.__getitem__, reverse=True)
        for variant in wanted[: self._compilers.idle]:
            gemm, _, tiles = variant
            job = Job(gemm, tokens_of[variant], tiles, current_gpu())
            self._compilers.submit(line := msgspec.json.encode(job))
            self._jobs[line], self._compiled[variant] = variant, None

    def _try(self, cell: Cell, tiles: Tiles) -> None:
        failed = self._compiled[_variant(cell.gemm, cell.tokens, tiles)]
        cell.times[tiles] = math.inf if failed else self._time(cell.gemm, cell.tokens, tiles)
        if cell.times[tiles] * NOISE < cell.times[cell.best]:
            cell.best = tiles

    def _time(self, gemm: Gemm, tokens: int, tiles: Tiles) -> float:
        try:
            return self._bench.microseconds(gemm, tokens, tiles)
        except BrokenDevice as error:
            self._store.mark_faulty(gemm.shape, tiles)
            raise PartitaError(
                f"the GPU faulted on {tiles} for {gemm.shape}: {error}. Run the same command "
                "again to go on without those tiles"
            ) from None
        except torch.OutOfMemoryError:
            raise PartitaError(
                "the GPU ran out of memory; stop other programs on it, or tune fewer task.tokens"
            ) from None
        except Exception as error:  # Triton's errors share no base class
            self.failures[f"{type(error).__name__}: {error}"[:300]] += 1
            return math.inf

    def _save(self) -> None:
        for gemm in dict.fromkeys(cell.gemm for cell in self.cells):
            if entries := dict(self._choose([c for c in self.cells if c.gemm == gemm])):
                self._store.update(gemm.shape, entries)

    def _choose(self, cells: list[Cell]) -> Iterator[tuple[int, Entry]]:
        needed = {cell.rules for cell in cells}
        for cell in reversed(cells):
            if (rules := cell.times.get(cell.rules, math.inf)) == math.inf:
                continue
            costs = {
                tiles: cost * (1 if tiles in needed else LEAST_OWN_GAIN)
                for tiles, cost in cell.times.items()
                if cost * LEAST_GAIN < rules
            }
            verdicts = (
                self._verdict(cell, tiles) for tiles in sorted(costs, key=costs.__getitem__)
            )
            entry, finished = next(filter(None, verdicts), None), not cell.untried()
            if entry and entry.tiles:
                needed.add(entry.tiles.unpacked())
                yield cell.tokens, msgspec.structs.replace(entry, finished=finished)
            elif finished:
                yield cell.tokens, Entry(None, round(rules, 2), round(rules, 2))

    def _verdict(self, cell: Cell, tiles: Tiles) -> Entry | None:
        if tiles not in cell.verdicts:
            cell.verdicts[tiles] = self._confirm(cell, tiles)
        return cell.verdicts[tiles]

    def _confirm(self, cell: Cell, tiles: Tiles) -> Entry | None:
        """The fastest of many timings is partly luck, so a winner must win afresh."""
        gemm, fewer = cell.gemm, cell.fewer_tokens
        rules, own = (self._time(gemm, cell.tokens, each) for each in (cell.rules, tiles))
        if not own * LEAST_GAIN < rules < math.inf:
            return None
        if self._time(gemm, fewer, tiles) > self._time(gemm, fewer, gemm.rules(fewer)):
            return None
        if not self._bench.is_right(gemm, cell.tokens, tiles):
            self.failures[f"{tiles} disagrees with the reference for {gemm.shape}"] += 1
            cell.times[tiles] = math.inf
            cell.best = min(cell.times, key=cell.times.__getitem__)
            return None
        return Entry(StoredTiles.of(tiles), round(own, 2), round(rules, 2))
